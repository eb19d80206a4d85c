"""Tasks of one's own, made of the kit."""

import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from pydantic import ValidationError
from transformers import AutoModelForCausalLM, AutoTokenizer

from orchestrator import Input, InputError, Task, run_task
from orchestrator.task.registry import Registry, Source
from tasks.kit import ModelTask
from tasks.lm.perplexity import Perplexity
from tasks.loading import language_model
from tasks.vignettes.build import Build
from tasks.vignettes.score import Score
from tests.trainings import Line, crashing_at, weights

EXAMPLES = Path(__file__).parents[2] / "examples"
TEXT = "We met Aino Ilmari, and left."


class Spans(ModelTask, name="test.spans"):
    spans: list[list[int]] = [[7, 11], [7, 18], [18, 19]]

    def measure(self, model, part):
        return {"bits": {"bits": model.surprisal([TEXT], [self.spans])[0]}}


class Saves(Task, name="test.saves"):
    source: str

    def run(self, context):
        for loader in (AutoModelForCausalLM, AutoTokenizer):
            loader.from_pretrained(self.source).save_pretrained(context.folder / "model")


@pytest.fixture
def gru(trainings):
    path = EXAMPLES / "recurrent.py"
    task = Registry([Source(path, path.read_text())]).find("my.gru")
    return lambda **params: task.model_validate({"corpus": trainings.text, "width": 8, "batch_size": 4} | params)


def test_the_surprisal_of_spans_equals_a_plain_pass(tiny_gpt2, tmp_path):
    ids = [50256, *AutoTokenizer.from_pretrained(tiny_gpt2).encode(TEXT)]  # We| met| A|ino| Il|mar|i|,| and| left|.
    logs = AutoModelForCausalLM.from_pretrained(tiny_gpt2)(torch.tensor([ids])).logits[0].log_softmax(-1)
    bits = (-logs[range(len(ids) - 1), ids[1:]] / math.log(2)).tolist()
    expected = [sum(bits[2:4]), sum(bits[2:-4]), bits[-4]]
    assert run_task(Spans(model=tiny_gpt2), tmp_path).table("bits")["bits"].to_pylist() == pytest.approx(expected)
    with pytest.raises(InputError, match="is empty or outside its text"):
        run_task(Spans(model=tiny_gpt2, spans=[[7, 99]]), tmp_path)


def test_one_load_serves_all_tasks_and_ablations(project, tiny_gpt2, monkeypatch):
    loads, load = [], language_model._load
    monkeypatch.setattr(language_model, "_load", lambda *arguments: loads.append(1) or load(*arguments))
    project.write(
        "plan.yaml",
        f"""
        include: [{EXAMPLES / "probe.py"}]
        matrix:
          damage: {{none: null, head: {{kind: silence, heads: [[0, 1]]}}, shuffled: shuffle-qk}}
        steps:
          stimuli: {{task: vignettes.build, params: {{sets: 1, rotations: 1}}}}
          damaged: {{task: vignettes.score, params: {{model: {tiny_gpt2}, vignettes: $stimuli, ablation: $damage}}}}
          probe: {{task: my.names, params: {{model: {tiny_gpt2}, names: {EXAMPLES / "names.csv"}}}}}
    """,
    )
    project.run()
    assert len(loads) == 1 and len(set(project.table("damaged", "items")["repeat_surprisal"].to_pylist())) == 9
    alone = run_task(project.load().study.jobs[project.status()[-1]["key"]].task, project.folder / "alone")
    assert project.table("probe").equals(alone.table("mentions"))


def test_a_step_that_saves_a_hugging_face_model_can_be_scored(tiny_gpt2, tmp_path):
    vignettes = run_task(Build(sets=1, rotations=1), tmp_path)
    saved, direct = (
        run_task(Score(model=model, vignettes=vignettes), tmp_path).table("words")
        for model in (run_task(Saves(source=str(tiny_gpt2)), tmp_path), tiny_gpt2)
    )
    assert saved == direct
    for task in (vignettes.params, Line()):
        with pytest.raises(ValidationError, match="expected a step that makes a language model"):
            Score(model=Input("key", task), vignettes=vignettes)


def test_ones_own_module_is_resumed_continued_kept_and_scored(gru, tmp_path):
    task = gru(epochs=2, keep={"epochs": 1}, checkpoint_seconds=1e-9)
    with crashing_at(13):
        run_task(task, tmp_path / "a")
    resumed, straight, first = (
        run_task(task, tmp_path / "a"),
        run_task(task, tmp_path),
        run_task(gru(epochs=1), tmp_path),
    )
    continued = run_task(gru(continue_from=first, epochs=2), tmp_path)
    assert weights(resumed.folder) == weights(straight.folder) == weights(continued.folder) != weights(first.folder)
    with pytest.raises(InputError, match="the network is not that of `continue_from`"):
        run_task(gru(continue_from=first, width=9), tmp_path)

    rows = run_task(Perplexity(model=straight, checkpoint="all", split="valid"), tmp_path).table("summary").to_pydict()
    assert rows["epoch"] == [1, 2]
    assert rows["perplexity"] == pytest.approx(straight.table("history")["valid_perplexity"].to_pylist(), rel=0.02)


def test_any_data_and_loss_can_be_trained_in_parts(tmp_path):
    task = Line(epochs=40, learning_rate=0.1, batch_size=8, precision="float64")
    whole, parts = (run_task(task.model_copy(update={"micro_batch_size": n}), tmp_path / str(n)) for n in (8, 3))
    torch.testing.assert_close(weights(parts.folder), weights(whole.folder))
    torch.testing.assert_close(weights(whole.folder), {"weight": [[3.0]], "bias": [-1.0]}, atol=0.05, rtol=0)
    assert "valid_perplexity" not in whole.table("history").column_names


def test_run_task_leaves_the_processs_settings_alone(trainings, tmp_path, monkeypatch):
    changed = []
    monkeypatch.setattr(torch, "set_flush_denormal", changed.append)
    monkeypatch.setattr("models.cpu.ctypes", None)
    run_task(Perplexity(model=run_task(trainings.task("gpt2", max_steps=1), tmp_path)), tmp_path)
    assert changed == []


@pytest.mark.parametrize(
    "arguments", [["--help"], ["status", EXAMPLES / "recurrent.yaml"], ["status", "working-memory-cpu"]]
)
def test_help_and_status_load_no_heavy_library(arguments, tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", *arguments]
    report = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    loaded = {line.rpartition("|")[2].strip() for line in report.splitlines()}
    assert "typer" in loaded and not loaded & {"torch", "transformers", "ray", "mlflow", "matplotlib", "scipy"}
