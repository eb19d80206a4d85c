"""MLflow says what the workspace says. The store is a real one, and the work runs in this process."""

import sqlite3
import threading
from contextlib import closing

import psutil
import pytest

from orchestrator.storage import is_locked


@pytest.fixture(autouse=True)
def plan(project):
    project.plan("steps: {sum: {task: toy.sum, params: {source: ten.txt}}}")
    project.write("ten.txt", "10")


def curve(project, name):
    points = project.client().get_metric_history(project.runs()["sum"].info.run_id, name)
    return [(point.step, point.value) for point in sorted(points, key=lambda point: point.step)]


def logging(metrics, step=0):
    return (
        "from orchestrator import Context\n"
        f"Context(next(Path().glob('workspace/jobs/*/*/output')).parent).log({metrics}, {step})\n"
    )


def test_the_last_of_several_values_for_a_step_counts(project):
    project.at("step 1", logging({"loss": 3}) + logging({"loss": 1}) + logging({"loss": 2}))
    project.run(mlflow=True)
    assert curve(project, "loss") == [(0, 2)]


@pytest.mark.parametrize("before_the_crash", [30, 77])
def test_after_a_resume_a_curve_is_the_one_that_the_result_came_from(project, before_the_crash):
    project.at("step 3", logging({"total": before_the_crash}, 3) + "raise KeyboardInterrupt")
    project.run(code=130, mlflow=True)
    first = project.runs()["sum"].info
    project.run(mlflow=True)
    assert curve(project, "total") == [(1, 10), (2, 20), (3, 30), (4, 40)]
    assert (first.status, project.runs()["sum"].info.run_id == first.run_id) == ("KILLED", before_the_crash == 30)


def test_a_finished_job_is_finished_even_if_its_files_cannot_be_uploaded(project):
    (project.workspace / "mlflow").mkdir(parents=True)
    blocked = project.write("workspace/mlflow/artifacts", "A file, where the folder should be.")
    assert "Unpublished: 1 job" in project.run(mlflow=True)
    assert project.runs()["sum"].info.status == "FINISHED"
    blocked.unlink()
    assert "Unpublished" not in project.run(mlflow=True)
    run = project.runs()["sum"]
    assert "sum.parquet" in [each.path for each in project.client().list_artifacts(run.info.run_id)]
    assert run.info.status == "FINISHED" and "orchestrator.incomplete" not in run.data.tags


def test_a_run_that_was_only_created_gets_its_params_later(project, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr("mlflow.MlflowClient.log_batch", lambda *_: 1 / 0)
        assert "Unpublished: 1 job" in project.run(mlflow=True)
    assert not project.runs()["sum"].data.params
    project.run(mlflow=True)
    run = project.runs()["sum"]
    assert run.info.status == "FINISHED" and run.data.params["source"].startswith("ten.txt")


def test_runs_written_just_before_the_store_goes_away_count_as_published(project, monkeypatch):
    def create_two(*arguments):
        if len(created) == 2:
            monkeypatch.setattr(MlflowClient, "get_experiment_by_name", lambda *_: 1 / 0)
            raise ConnectionError
        created.append(create(*arguments))
        return created[-1]

    from mlflow import MlflowClient

    project.plan("matrix: {count: [1, 2, 3]}\nsteps: {numbers: {task: toy.numbers, params: {count: $count}}}")
    project.run()
    create, created = MlflowClient.create_run, []
    monkeypatch.setattr("orchestrator.tracking.publisher.TURN_SECONDS", 600)
    monkeypatch.setattr(MlflowClient, "create_run", create_two)
    assert "Unpublished: 1 job (numbers count=3)" in project.run(mlflow=True)


def test_a_damaged_store_is_written_anew(project):
    project.run(mlflow=True)
    database = project.workspace / "mlflow/mlflow.db"
    whole = database.read_bytes()
    for command, garbage in [("run", b"garbage" * 999), ("sync", whole[: len(whole) // 2]), ("run", b"")]:
        database.write_bytes(garbage)
        assert "mlflow.db was damaged" in project.call(command, "plan.yaml", mlflow=True)
        assert curve(project, "total")[-1] == (4, 40) and project.done().count("step 1") == 1


def test_the_workspaces_store_is_open_only_under_the_workspaces_lock(project):
    from sqlalchemy import event
    from sqlalchemy.engine import Engine

    held = []

    def note(*_):
        if threading.current_thread().name == "mlflow":
            held.append(is_locked(project.workspace / "locks/mlflow"))

    event.listen(Engine, "before_cursor_execute", note)
    try:
        project.run(mlflow=True)
    finally:
        event.remove(Engine, "before_cursor_execute", note)
    assert held and all(held)
    assert not [each for each in psutil.Process().open_files() if each.path == f"{project.workspace}/mlflow/mlflow.db"]


def test_of_a_jobs_runs_only_the_newest_stays_whatever_page_they_are_on(project, monkeypatch):
    monkeypatch.setattr("orchestrator.tracking.experiment.RUNS_IN_A_PAGE", 2)
    project.run(mlflow=True)
    client, run = project.client(), project.runs()["sum"]
    for earlier in range(1, 6):
        client.create_run(run.info.experiment_id, run.info.start_time - earlier, run.data.tags)
    project.call("sync", "plan.yaml", mlflow=True)
    assert [each.info.run_id for each in client.search_runs([run.info.experiment_id])] == [run.info.run_id]


@pytest.mark.parametrize("room", [0, 3])
def test_no_run_is_lost_when_the_store_fills_up(project, monkeypatch, room):
    def cramped(*arguments, **options):
        database = connect(*arguments, **options)
        database.execute(f"PRAGMA max_page_count = {pages + room}")
        return database

    project.run(mlflow=True)
    with closing((connect := sqlite3.connect)(project.workspace / "mlflow/mlflow.db")) as database:
        database.execute("VACUUM")
        (pages,) = database.execute("PRAGMA page_count").fetchone()
    project.plan(
        f"matrix: {{n: {list(range(1, 13))}}}\nsteps: {{number: {{task: toy.numbers, params: {{count: $n}}}}}}"
    )
    project.run()
    with monkeypatch.context() as patched:
        patched.setattr("sqlite3.connect", cramped)
        assert "disk is full" in project.run(mlflow=True)
    assert "Unpublished" not in project.run(mlflow=True)
    runs = project.client().search_runs([project.runs()["sum"].info.experiment_id], "tags.step = 'number'")
    assert sorted((int(run.data.params["n"]), run.info.status) for run in runs) == [
        (n, "FINISHED") for n in range(1, 13)
    ]
