"""A workspace of each released format, as that release wrote it. These archives are never written anew.

When a built-in task raises its version, its jobs here and those that follow them are rightly pending. Then expect that
in the tests that go by the plan; the one that goes by the stored keys always holds.
"""

import shutil
import tarfile
from pathlib import Path

import pytest

from orchestrator.workspace.workspace import Workspace


def unpacked(project, name):
    shutil.copytree(Path(__file__).with_name(name), project.folder, dirs_exist_ok=True)
    with tarfile.open(project.folder / "workspace.tar.xz") as archive:
        archive.extractall(project.folder, filter="data")
    return project


@pytest.fixture
def old(project):
    return unpacked(project, "1")


def test_format_1_has_every_result_under_its_stored_key(old):
    workspace = Workspace(old.workspace)
    (launch,) = workspace.launches().values()
    manifests = [workspace.job(cell.key).manifest() for cell in launch.cells]
    assert [each and each.identity["version"] for each in manifests] == [1] * 12 + [None] * 2
    assert all(workspace.job(cell.key).unfinished() for cell in launch.cells[12:])
    assert "Not needed: 0 folders" in old.cli("gc")


def test_format_1_shows_all_its_work(old):
    assert [cell["state"] for cell in old.status()] == ["done"] * 12 + ["failed", "interrupted"]
    assert old.table("perplexity")["perplexity"].to_pylist() == pytest.approx([24.94, 22.65], abs=0.01)
    assert old.table("report", "headline")["repeat"][0].as_py() == "99.9 [98.2, 103.3]"


def test_format_1_goes_on_from_its_weights_shards_checkpoints_and_runs(old, monkeypatch):
    def from_weights():
        surprisal = old.table("recall", "words")["surprisal"].to_pylist()
        return surprisal, old.table("translations", "translations")["annotated"].to_pylist()

    (surprisal, translations), runs = from_weights(), old.runs("format-1")
    monkeypatch.setenv("FAILING_SHARD", "2")  # The saved one.
    output = old.run("--force", "recall", "--force", "translations", mlflow=True)
    assert "Finished 6 jobs" in output and "longer: from a checkpoint at step 18" in output
    assert from_weights() == (pytest.approx(surprisal, abs=1e-4), translations)
    assert old.table("squares")["square"].to_pylist() == [4, 9]
    assert old.table("longer")["epoch"].to_pylist() == list(range(1, 21))

    now = old.runs("format-1")
    assert now.keys() == runs.keys() and {run.info.status for run in now.values()} == {"FINISHED"}
    assert all(now[name].info.run_id == runs[name].info.run_id for name in ("text", "squares", "longer"))
    assert "summary.parquet" in [each.path for each in old.client().list_artifacts(now["text"].info.run_id)]
    assert now["text"].info.artifact_uri.startswith(old.workspace.as_uri())


def test_format_1_has_no_checksums_but_its_damage_is_found_and_mended_alone(old, monkeypatch):
    monkeypatch.setenv("FAILING_SHARD", "2")
    (old.result("text") / "summary.parquet").write_bytes(b"")
    (old.result("pairs") / "dropped.parquet").unlink()
    assert old.states()[0] == "pending"
    output = old.run()
    assert "Finished 4 jobs" in output and "longer: from a checkpoint at step 18" in output


def test_of_release_0_2s_results_only_the_wrong_ones_are_redone(project):
    pending = {cell["step"]: cell["reason"] for cell in unpacked(project, "0.2.0").status() if cell["state"] != "done"}
    assert pending == {
        "numbered": "release 0.2.0 misread the file of nouns",
        "loaded": "release 0.2.0 misread the table",
        "table": "release 0.2.0 took vignettes.csv for plain text",
        "diverged": "release 0.2.0 capped the loss of this training, which diverged",
        "best": "checkpoint changed from the default to best",
        "short": "release 0.2.0 left out the 2 longest pairs",
    }
    assert "the training diverged" in project.run(code=1)
    assert project.states().count("done") == 12 and project.table("short")["sentences"].to_pylist() == [8]


def test_a_training_of_release_0_2_keeps_its_default_and_so_do_new_cells_beside_it(project):
    unpacked(project, "0.2.0")
    output = project.run("--only", "default", "--force", "default", "--set", "seed=[1, 2]")
    kept = "schedule.warmup: 4000, best_by: loss"
    assert f"'default' keeps the defaults that an earlier release ran it with ({kept})" in output

    def warmups(*overrides):
        study = project.load(*overrides).study
        return [study.jobs[cell.key].task.schedule.warmup for cell in study.steps["default"]]

    assert warmups("seed=[1, 2, 3]") == [4000] * 3
    assert warmups("default.schedule.warmup=auto") == warmups("default.epochs=5") == ["auto"]
