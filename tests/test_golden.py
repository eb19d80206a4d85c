"""A built-in task whose defaults or output change must raise its version, or workspaces would keep stale results.

A default that is marked `Formerly` is exempt.
After raising a version, record the new values with `UPDATE_GOLDEN=1 pytest tests/test_golden.py`. Where old
results stay right, or `flaw_in` names the wrong ones, set it to the tasks' names, with commas, and keep the version.
"""

import json
import os
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from orchestrator import run_task
from orchestrator.task.keys import _Encoder, digest, first_default, models_in
from orchestrator.task.registry import Registry
from tests.tasks.test_score import load

GOLDEN = Path(__file__).with_name("golden.json")
BUILT_IN = [name for name in Registry().names() if Registry().find(name).__module__.startswith("tasks.")]


def defaults(model, prefix=""):
    found = {}
    for name, field in model.model_fields.items():
        if not field.is_required():
            found[prefix + name] = json.dumps(_Encoder("").encode(first_default(field)))
        for inner in models_in(field.annotation):
            found |= defaults(inner, f"{prefix}{name}.{inner.__name__}.")
    return found


def tables(result):
    """Each column's hash; for floating-point numbers, which vary in rounding, a weighted sum."""
    found = {}
    for path in sorted(result.folder.glob("*.parquet")):
        for name, column in zip((table := pq.read_table(path)).column_names, table.columns, strict=True):
            if pa.types.is_floating(column.type):
                found[f"{path.stem}.{name}"] = sum(
                    (1 + row % 7) * (value or 0) for row, value in enumerate(column.to_pylist())
                )
            elif not name.endswith("_signature") and path.stem != "means":
                found[f"{path.stem}.{name}"] = digest(column.to_pylist())[:8]
    return found


@pytest.fixture(scope="module")
def outputs(trainings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("golden")

    def run(name, **params):
        return run_task(Registry().find(name).model_validate(params), folder)

    exact = {"precision": "float64"}
    gpt2, lstm = (trainings.run(kind, dropout=0, **exact) for kind in ("gpt2", "awd-lstm"))
    translator = trainings.run("translator", dropout=0, best_by="loss", **exact)
    frames = ["plain", "name", "comma", "shuffled-preface", "shuffled-prompt"]
    fillers = ["intact", "scrambled", "incongruent"]
    designs = [
        {"nouns": ["arbitrary", "semantic"]},
        {"sets": 1, "rotations": 1, "frames": frames, "fillers": fillers, "lengths": [4, 435]},
    ]
    vignettes = run("vignettes.build", set_sizes=2, lengths=4)
    scores = [run("vignettes.score", model=model, vignettes=vignettes, **exact) for model in (gpt2, lstm)]
    (folder / "t.txt").write_text("Alice copied the list.\n")
    (folder / "p.csv").write_text("good,bad\nAlice copied the list,Alice the copied list\n")
    lists = run("recall.corpus", train=50, valid=10, test=5)
    evaluation = run("mt.evaluate", model=translator, **exact)
    return {
        "vignettes.build": [run("vignettes.build", designs=designs)],
        "vignettes.load": [
            load(folder, [{"preface": " A:", "first": "a,b", "between": "B:", "second": ["b", "a"], "x": "07"}])
        ],
        "vignettes.score": scores,
        "vignettes.report": [run("vignettes.report", scores=scores[0], figures=[])],
        "report": [
            run("report", results=scores[0], table="items", values="first_surprisal", by="condition", figures=[])
        ],
        "select": [run("select", among={"gpt2": gpt2, "lstm": lstm}, min="valid_loss")],
        "surprisal.score": [
            run("surprisal.score", model=model, texts=folder / "t.txt", **exact) for model in (gpt2, lstm)
        ],
        "surprisal.pairs": [run("surprisal.pairs", model=gpt2, pairs=folder / "p.csv", **exact)],
        "heads.score": [run("heads.score", model=gpt2, vignettes=vignettes, **exact)],
        "heads.ablate": [run("heads.ablate", model=gpt2, vignettes=vignettes, **exact)],
        "recall.corpus": [lists],
        "recall.accuracy": [run("recall.accuracy", model=trainings.run("gpt_neox", corpus=lists, **exact), **exact)],
        "lm.corpus": [trainings.text, run("lm.corpus", source="generated")],
        "lm.train": [gpt2, lstm],
        "lm.perplexity": [run("lm.perplexity", model=model, **exact) for model in (gpt2, lstm)],
        "mt.corpus": [trainings.pairs],
        "mt.train": [translator],
        "mt.evaluate": [evaluation],
        "mt.report": [run("mt.report", evaluations=evaluation)],
    }


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_task_is_what_its_version_was(name, outputs):
    task, golden = Registry().find(name), json.loads(GOLDEN.read_text())
    now = {"version": task.__task__.version} | {f"default {key}": value for key, value in defaults(task).items()}
    now |= {
        f"{number} {key}": value for number, result in enumerate(outputs[name]) for key, value in tables(result).items()
    }
    update = os.environ.get("UPDATE_GOLDEN")
    if name in (update or "").split(",") or (update and golden.get(name, {}).get("version") != now["version"]):
        GOLDEN.write_text(json.dumps(golden := golden | {name: now}, indent=0, sort_keys=True) + "\n")
    # A new parameter changes no key, so only what was recorded is compared.
    expected = {
        key: pytest.approx(value, rel=1e-4, abs=1e-6) if isinstance(value, float) else value
        for key, value in golden[name].items()
    }
    assert {key: now.get(key) for key in expected} == expected
