"""Only the user's explicit word discards a checkpoint or a result that a plan needs."""

import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

PLAN = """
steps:
  numbers: {task: toy.numbers, params: {count: 3}}
  sum: {task: toy.sum, params: {numbers: $numbers, source: ten.txt}}
"""
STEPS = [f"step {step}" for step in range(1, 5)]


@pytest.fixture(autouse=True)
def plan(project):
    project.write("ten.txt", "10")
    project.plan(PLAN)


def total(project):
    return project.table("sum")["total"][0].as_py()


@pytest.mark.parametrize(
    ("away", "message"),
    [("os.rename('ten.txt', 'away')", "cannot read"), ("Path('ten.txt').write_text('99')", "changed while")],
)
def test_a_training_goes_on_once_its_file_is_back(project, away, message):
    project.at("step 3", away)
    assert message in project.run(code=None)
    project.write("ten.txt", "10")
    assert "from a checkpoint at step 2" in project.run()
    assert (total(project), project.done().count("step 1")) == (52, 1)


def test_a_forced_job_that_failed_goes_on_from_its_checkpoint(project):
    project.run()
    full = project.write("fill step 3", "")
    assert "the disk is full" in project.run("--force", "sum", code=1)
    full.unlink()
    project.run("--force", "sum")
    assert project.done() == ["numbers 3", *STEPS, *STEPS]
    project.run("--force", "sum")
    assert project.done().count("step 1") == 3


@pytest.mark.parametrize("between", [[], ["--only", "numbers"]], ids=["at once", "after another launch"])
def test_so_does_a_job_that_follows_a_forced_one(project, between):
    project.run()
    full = project.write("fill step 3", "")
    project.run("--force", "numbers", code=1)
    full.unlink()
    if between:
        project.run(*between)
    assert "add --afresh" in project.run("--force", "numbers")
    assert project.done() == ["numbers 3", *STEPS] * 2


def test_afresh_starts_an_unfinished_force_over(project):
    project.interrupt("step 3", "--force", "sum")
    project.run("--force", "sum", "--afresh")
    assert project.done() == ["numbers 3", *STEPS[:2], *STEPS]
    assert "goes with --force" in project.run("--afresh", code=2)


@pytest.mark.parametrize("trouble", [None, "no records", "unreadable input", "moved"])
def test_gc_keeps_what_a_reverted_plan_needs(project, trouble):
    project.interrupt("step 3")
    project.plan(PLAN.replace("count: 3", "count: 5"))
    project.run()
    if trouble == "moved":
        project.folder = Path(shutil.copytree(project.folder, project.folder / "copy"))
    plan = project.folder / "plan.yaml"
    plan.write_text(plan.read_text().replace("count: 5", "count: 3"))
    if trouble == "no records":
        shutil.rmtree(project.workspace / "launches")
    elif trouble == "unreadable input":
        (project.folder / "ten.txt").unlink()
    assert "Deleted 0 folders" in project.call("gc", "--yes")
    project.write("ten.txt", "10")
    assert project.states() == ["done", "interrupted"]


def test_gc_deletes_unclaimed_jobs_on_request(project):
    project.run()
    shutil.rmtree(project.workspace / "launches")
    assert "Keeping 2 jobs" in project.call("gc", "--yes")
    assert "Deleted 2 folders" in project.call("gc", "--unclaimed", "--yes")


@pytest.mark.parametrize("deleted", ["unread.txt", "numbers.parquet", "../.."])
def test_restoring_an_input_keeps_the_work_after_it(project, deleted):
    def delete():
        path = (project.result("numbers") / deleted).resolve()
        shutil.rmtree(path) if path.is_dir() else path.unlink()

    project.interrupt("step 3")
    delete()
    project.run()
    delete()
    project.run()
    assert project.done() == ["numbers 3", *STEPS[:2], "numbers 3", *STEPS[2:], "numbers 3"]


def test_a_checkpoint_from_another_input_is_named_and_left_for_gc(project):
    project.interrupt("step 3")
    (project.result("numbers") / "unread.txt").unlink()
    project.at("numbers 3", "[(path / 'new').touch() for path in Path().glob('workspace/jobs/*/*/output')]")
    assert "a checkpoint at step 2 came from other inputs" in project.run()
    assert list(project.workspace.glob("jobs/*/*/checkpoints/*2/state"))
    project.call("gc", "--yes")
    assert not list(project.workspace.glob("jobs/*/*/checkpoints")) and project.states() == ["done"] * 2


WITHOUT_RAY = """
from orchestrator.cli import app, run
from orchestrator.cluster import session
from tests.executor import connect
session.connect, run.Store = connect, lambda *_: None
app.main()
"""


@pytest.mark.parametrize("redirection", ["| true", ">&- 2>&-", ">/dev/full"])
def test_a_launch_outlives_its_output(project, redirection):
    script, root = project.write("main.py", WITHOUT_RAY), str(Path(__file__).parents[2])
    command = f"set -o pipefail; {sys.executable} {script} run plan.yaml {redirection}"
    ended = subprocess.run(["bash", "-c", command], env=os.environ | {"PYTHONPATH": root}, capture_output=True)
    assert (ended.returncode, ended.stderr, total(project)) == (0, b"", 52)


def test_progress_that_cannot_be_read_stops_nothing(project, monkeypatch):
    def read_bytes(path, real=Path.read_bytes):
        if path.name == "progress.json":
            raise OSError(errno.ESTALE, "Stale file handle")
        return real(path)

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    monkeypatch.setattr("orchestrator.cli.progress.time.monotonic", iter(range(0, 10**6, 400)).__next__)
    project.interrupt("step 3")
    assert project.status()[1]["reason"] == "resumes from a checkpoint at step 2"
    project.run()


def test_a_job_that_another_machine_has_just_finished_is_not_redone(project, monkeypatch):
    """Simulates NFS's cache: a file that was absent stays so until its folder is opened."""
    project.run()
    job = project.result("numbers").parents[1]
    absent = {job / "manifest.json"}

    def read_bytes(path, real=Path.read_bytes):
        if path in absent:
            raise FileNotFoundError
        return real(path)

    def open_(path, *arguments, real=os.open, **options):
        if path == job:
            absent.clear()
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, "read_bytes", read_bytes)
    monkeypatch.setattr(os, "open", open_)
    project.run()
    assert project.done() == ["numbers 3", *STEPS]
