"""What would fail later is refused before any work."""

import subprocess
from pathlib import Path

import pytest
import torch

from orchestrator import InputError, run_task
from orchestrator.task.gpu import gpu_problem

PLAN = """
steps:
  stimuli: {task: vignettes.build}
  text: {task: lm.corpus, params: {source: generated}}
  lm: {task: lm.train, params: {corpus: $text, model: {layers: 2, heads: 4, context: 64}, max_steps: 50}}
  longer: {task: lm.train, params: {continue_from: $lm}}
  perplexity: {task: lm.perplexity, params: {model: $lm}}
  own: {task: vignettes.score, params: {model: $lm, vignettes: $stimuli}}
  hub: {task: vignettes.score, params: {model: openai-community/gpt2, vignettes: $stimuli}}
  report: {task: vignettes.report, params: {scores: $hub}}
  any: {task: report, params: {results: $hub, table: items}}
"""
CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("report.figures=[{x: setsize}]", "did you mean 'set_size'"),
        ("report.figures=[{x: length, panel: colour}]", "`figures` names 'colour'"),
        ("report.published=[{where: {size: 3}, value: 1}]", "`published` names 'size'"),
        ("report.contrasts=[{of: condition, levels: [permuted, repeat]}]", "condition = permuted, which no row"),
        ("report.contrasts=[{of: position, levels: [1, 2]}]", "`contrasts` names 'position'"),
        ("report.figures=[{x: length, where: {set_size: 4}}]", "set_size = 4, which no row has"),
        ("any.figures=[{x: conditon}]", "did you mean 'condition'"),
        ("any.values=first_surprisl", "did you mean 'first_surprisal'"),
        ("stimuli.lengths=[14, 15]", "is the same text as 'intact' at 14"),
        ("stimuli.fillers={own: {text: " + "on and " * 99 + "on}}", "whole sentences of the filler 'own' give about"),
        ("hub.ablation={kind: silence, heads: [[0, 12]]}", "no head 12; the model's heads are 0 to 11"),
        ("own.ablation={kind: silence, layers: 2}", "no layer 2; the model's layers are 0 to 1"),
        ("hub.where={set_size: 4}", "set_size = 4, which no row has"),
        ("hub.by=conditon", "did you mean 'condition'"),
        ("perplexity.context=65", "the model can take 64 tokens"),
        ("longer.max_steps=20", "`continue_from` runs to step 50"),
    ],
)
def test_a_dry_run_finds_it(project, override, message):
    project.write("plan.yaml", PLAN)
    assert "Would run 9" in project.run("--dry-run")
    assert message in project.run("--dry-run", "--set", override, code=2)


@pytest.mark.parametrize(
    ("found", "message"),
    [
        (
            ("2.13.0", "13.0", "550.54.15", None, []),
            "(driver 550.54.15): its CUDA 13.0 needs driver 580 or later; install torch==2.13.0+cu126",
        ),
        (
            ("2.13.0", "13.0", "580.65", (7, 0), CUDA_13),
            "no kernels for compute capability 7.0; install torch==2.13.0+cu126",
        ),
        (("2.13.0+cpu", None, "580.65", None, []), "built for CPUs only; install torch==2.13.0+cu130"),
        (("2.13.0", "13.0", "470.82", None, []), "update the driver to 580"),
    ],
)
def test_an_unusable_gpu_is_explained(found, message):
    assert message in gpu_problem(*found)
    assert gpu_problem("2.13.0", "13.0", "580.65", (8, 9), CUDA_13) is None


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_job_never_falls_back_from_its_gpu(trainings, tmp_path):
    with pytest.raises(InputError, match=r"torch \S+ cannot use the GPU"):
        run_task(trainings.task("gpt2"), tmp_path, gpu=0)


def test_make_does_not_keep_a_venv_of_an_old_python(tmp_path):
    """Scripts stand in for the two Pythons: the old one fails whatever it is asked."""
    for name, script in {
        ".venv/bin/python": "exit 1",
        "new": '[ "$1" = -c ] || { echo "$@" > asked; exit 1; }',
    }.items():
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
    for name in ("pyproject.toml", "constraints.txt"):
        (tmp_path / name).touch()
    subprocess.run(["make", "-f", Path(__file__).parents[2] / "Makefile", "install", "PYTHON=./new"], cwd=tmp_path)
    assert (tmp_path / "asked").read_text() == "-m venv --clear .venv\n"
