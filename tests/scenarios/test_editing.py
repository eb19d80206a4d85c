"""A plan is run, edited and run again."""

import csv
import shutil

from tests.orchestrator.test_keys import PLAN


def test_only_the_missing_work_is_done(project):
    project.write("start.txt", "1")
    project.plan(PLAN)
    assert "Would run 7 of 7 jobs" in project.cli("run", "plan.yaml", "--dry-run")
    assert not project.workspace.exists()

    output = project.cli("run", "plan.yaml")
    assert "total\ntotal\n   64\n" in output and "numbers size=large: counting to 3" in output
    assert len({process for what, process in project.journal() if what.startswith("shard")}) <= 2
    runs = project.runs()
    assert {run.info.status for run in runs.values()} == {"FINISHED"} and len(runs) == 7
    numbers = runs["numbers size=large"]
    assert {"size": "large", "count": "3", "shape.width": "8"}.items() <= numbers.data.params.items()
    assert numbers.data.metrics["count"] == 3
    assert {file.path for file in project.client().list_artifacts(numbers.info.run_id)} == {
        "log.txt",
        "numbers.parquet",
        "numbers.preview.csv",
        "provenance.json",
        "unread.txt",
    }
    assert "counting to 3" in project.cli("logs", "plan.yaml", "numbers", "--where", "size=large")

    # With nothing to do, neither Ray nor MLflow is even imported.
    project.environment["PYTHONPROFILEIMPORTTIME"] = "1"
    output = project.cli("run", "plan.yaml")
    del project.environment["PYTHONPROFILEIMPORTTIME"]
    imported = {line.rpartition("|")[2].strip() for line in output.splitlines()}
    assert "Nothing to do" in output and "pydantic" in imported and not {"ray", "mlflow", "torch"} & imported

    project.plan(PLAN.replace("[2, 3]", "[2, 3, 1]").replace("small", "little"))
    assert "Missing, as not done: powers size=little exponent=1" in project.cli(
        "results", "plan.yaml", "powers", "--output", "p.csv"
    )
    with (project.folder / "p.csv").open() as file:
        assert list(csv.DictReader(file))[-1] == {"size": "large", "exponent": "3", "n": "3", "power": "27"}
    before = len(project.done())
    project.run(mlflow=True)
    assert sorted(what for what in project.done()[before:] if what != "load 1") == [
        *["shard 1^1"] * 2,
        *["shard 2^1"] * 2,
        "shard 3^1",
        "total",
    ]
    assert "numbers size=little" in project.runs() and "numbers size=small" not in project.runs()

    project.write("start.txt", "2")
    reasons = {cell["step"]: (cell["state"], cell["reason"]) for cell in project.status("--set", "numbers.mode=down")}
    assert reasons["numbers"] == ("pending", "the file given as source changed; mode changed from the default to down")
    assert reasons["powers"] == ("pending", "input numbers changed")

    # A workspace that was moved and lost its MLflow store is published anew, with no work.
    project.write("start.txt", "1")
    project.workspace = project.workspace.rename(project.folder / "moved?50% #1")
    shutil.rmtree(project.workspace / "mlflow")
    assert "9 runs" in project.cli("sync", "plan.yaml", "--workspace", project.workspace)
    assert (project.workspace / "mlflow" / "mlflow.db").exists()
