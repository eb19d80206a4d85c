"""`gc` and the other commands that need no Ray, called in this process."""

import json
import os
import re
import time
from pathlib import Path

import pytest
from typer.testing import CliRunner

from orchestrator import Context, InputError, results
from orchestrator.cli.app import app
from orchestrator.workspace.jobs import Manifest


def command(*arguments):
    return CliRunner().invoke(app, arguments, catch_exceptions=False).output


def pretend_to_run(project, *overrides, seconds=0, skip=0):
    """Leave in the workspace what a launch would, and return the results' folders."""
    loaded, folders = project.load(*overrides), []
    with loaded.workspace.in_use():
        loaded.workspace.record_launch(loaded.study)
        for key, job in list(loaded.study.jobs.items())[skip:]:
            store = loaded.workspace.job(key)
            attempt = store.begin({}, {}, forced=True)[0]
            folders.append(store.folder(attempt).output)
            job.task.run(Context(store.folder(attempt).root))
            details = {"resources": {}, "hardware": [], "libraries": {}, "finished": attempt.started + seconds}
            store.commit(
                Manifest(
                    identity=job.identity.parts, attempt=attempt, files=["numbers.parquet", "unread.txt"], **details
                )
            )
    return folders


@pytest.fixture(autouse=True)
def plan(project):
    project.plan("matrix: {count: [1, 2]}\nsteps: {numbers: {task: toy.numbers, params: {count: $count}}}")


def test_a_parameter_that_follows_from_another_is_not_shown_as_required():
    assert {"model (required)", "corpus"} <= set(command("tasks", "mt.evaluate").splitlines())


def test_gc_deletes_only_with_yes_and_only_what_no_latest_launch_needs(project):
    one, two = pretend_to_run(project)
    (five,) = pretend_to_run(project, "count=5")
    project.plan("steps: {numbers: {task: toy.numbers, params: {count: 1}}}")
    (redone,) = pretend_to_run(project)
    assert "Not needed: 2 folders" in command("gc")
    assert all(folder.exists() for folder in (one, two, five, redone))
    command("gc", "--yes")
    assert [folder.parent.exists() for folder in (one, two, five, redone)] == [False, False, True, True]
    command("gc", "--forget", "plan")
    assert "Not needed: 0 folders" in command("gc")
    command("gc", "--forget", "plan.yaml", "--yes")
    assert not list(project.workspace.glob("jobs/*"))


def test_gc_leaves_all_that_the_product_did_not_write(project):
    output, linked = pretend_to_run(project)
    mine = [
        project.write(path, "mine")
        for path in (output / "notes.txt", output.parents[1] / "a.txt", "workspace/jobs/mine/b.txt", "workspace/c.txt")
    ]
    linked.rename(project.folder / "elsewhere")
    linked.symlink_to(project.folder / "elsewhere")
    for forget in (["--forget", "plan"], []):
        command("gc", *forget, "--yes")
        assert all(path.exists() for path in [*mine, project.folder / "elsewhere/numbers.parquet"])
    assert not (output / "numbers.parquet").exists()
    pretend_to_run(project)
    command("gc", "--forget", "plan", "--yes")
    assert all(path.exists() for path in mine)


def test_gc_refuses_beside_a_launch_or_a_damaged_record(project):
    pretend_to_run(project)
    with project.load().workspace.in_use(), pytest.raises(InputError, match="a launch is using this workspace"):
        command("gc", "--yes")
    next(project.workspace.glob("launches/*")).write_text("{")
    with pytest.raises(InputError, match="is damaged"):
        command("gc", "--yes")


def test_status_estimates_the_rest_from_finished_jobs(project):
    pretend_to_run(project, seconds=90)
    assert "About 4 min 30 s to go" in command("status", "plan.yaml", "--set", "count=[1, 2, 3, 4, 5]")


@pytest.mark.parametrize("earlier", [[], [(5, 900, "steps"), (6, 950, "steps")], [(5, 1, "files"), (6, 2, "files")]])
def test_status_estimates_a_forced_job_from_its_pace_in_the_present_phase(project, monkeypatch, earlier):
    pretend_to_run(project, "count=1", seconds=9)
    loaded = project.load("count=1")
    store = loaded.workspace.job(*loaded.study.jobs)
    context = Context(store.folder(store.begin({}, {}, forced=True)[0]).root)
    for now, done, unit in [*earlier, (10, 499, "steps"), (1000, 500, "steps"), (1060, 600, "steps")]:
        with monkeypatch.context() as patch:
            patch.setattr(time, "monotonic", lambda now=now: now)
            context.progress(done, 1000, unit)
    with store.try_lock():
        assert "About 4 min 0 s to go" in command("status", "plan.yaml", "--set", "count=1")


def test_results_in_a_notebook(project):
    pretend_to_run(project, skip=1)
    with pytest.warns(UserWarning, match="numbers count=1"):
        assert results("plan.yaml", "numbers").to_pydict() == {"count": [2, 2], "n": [0, 1]}
    with pytest.raises(InputError, match="no cell of the step 'numbers' is done"):
        results("plan.yaml", "numbers", set={"count": [7]})


def test_init_tasks_schema_and_version(project):
    command("init", "quickstart", "mine.yaml")
    assert (project.folder / "mine.yaml").read_text().startswith("# yaml-language-server: $schema=plan.schema.json")
    assert json.loads((project.folder / "plan.schema.json").read_text()) == json.loads(command("schema")), (
        "run `make format`"
    )
    with pytest.raises(InputError, match="exists already"):
        command("init", "quickstart", "mine.yaml")
    assert "toy.powers" in command("tasks", "--plan", "plan.yaml")
    assert "top_p = 0.9" in command("tasks", "mt.train")
    assert command("--version").startswith("orchestrator 0.")


def test_the_shell_completes_plans():
    environment = {"_ORCHESTRATOR_COMPLETE": "complete_bash", "COMP_WORDS": "orchestrator run qui", "COMP_CWORD": "2"}
    assert CliRunner().invoke(app, env=environment, prog_name="orchestrator").output.split() == ["quickstart"]


def test_doctor_names_what_would_stop_a_launch(project):
    assert "Nothing was found" in project.call("doctor")
    output = project.call("doctor", "--tracking-uri", "http://me:sesame@127.0.0.1:1", code=1)
    assert re.search("tracking store +PROBLEM", output) and "sesame" not in output


def test_the_settings_of_a_store_travel_only_with_that_store(tmp_path, monkeypatch):
    from orchestrator.cluster import submission

    (certificate := tmp_path / "ca.pem").write_text("a certificate")
    given = {"AWS_SECRET_ACCESS_KEY": "sesame", "MLFLOW_S3_ENDPOINT_URL": "s", "MLFLOW_TRACKING_INSECURE_TLS": "false"}
    monkeypatch.setattr(os, "environ", given | {"MLFLOW_TRACKING_SERVER_CERT_PATH": str(certificate)})
    assert submission.store_settings(None) == {}
    (bundle := tmp_path / "bundle").mkdir()
    monkeypatch.setattr(os, "environ", submission.write_bundle(bundle, None, "https://mlflow"))
    assert "sesame" not in (bundle / "submitted.json").read_text()
    certificate.unlink()
    monkeypatch.setattr(submission, "ROOT", bundle)
    submission.open_bundle()
    assert given.items() <= os.environ.items()
    assert Path(os.environ["MLFLOW_TRACKING_SERVER_CERT_PATH"]).read_text() == "a certificate"
