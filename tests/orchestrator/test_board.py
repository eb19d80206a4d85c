"""What launches do to a workspace, driven by hand and so without Ray."""

import pytest

from orchestrator import Context, FileOrFolder, JobError, ShardedTask, run_task
from orchestrator.launch.capacity import Request
from orchestrator.launch.queue import JobQueue, select
from orchestrator.tracking.view import RunView
from orchestrator.worker.work import Environment
from orchestrator.workspace.jobs import Failure

PLAN = """
matrix: {n: [1, 2], row: [a, b]}
steps:
  first: {task: toy.numbers, params: {count: $n, source: start.txt}, resources: {accelerator: $row}}
  second: {task: toy.powers, params: {numbers: $first}}
"""


@pytest.fixture
def launch(project):
    project.write("start.txt", "1")
    project.plan(PLAN)

    def start(force=()):
        loaded = project.load()
        with loaded.workspace.in_use():
            selection = select(loaded, loaded.statuses, [], force)
            loaded.workspace.record_launch(loaded.study, selection.forced_steps, selection.forcing)
        requests, environment = dict.fromkeys(selection.todo, Request(1)), Environment(loaded.workspace.lock, {})
        return JobQueue(loaded.study, loaded.workspace, loaded.statuses, requests, selection, environment, {})

    return start


def do(queue, jobs=None):
    """Commit the given jobs, or all."""
    while ready := jobs or queue.take_ready():
        for job in ready:
            if opened := queue.begin(job):
                queue.commit(opened, {})
        if jobs:
            return


def states(project):
    return [status.state for status in project.load().statuses.values()]


def test_touching_an_input_spoils_nothing(project):
    project.write("start.txt", "1")
    project.plan("steps: {a: {task: toy.numbers, params: {source: start.txt}}}")
    project.at("numbers 3", "Path('start.txt').touch()")
    project.run()
    assert states(project) == ["done"]


def test_an_interrupted_force_goes_on_where_it_was(launch):
    do(launch())
    forced = launch(["first"])
    done, left = forced.take_ready()
    do(forced, [done])
    assert [job.name for job in launch(["first"]).take_ready()] == [left.name, "second n=1 row=a (+1)"]


def test_a_launch_does_not_undo_what_another_has_forced_meanwhile(project, launch):
    slow = launch()
    do(slow, slow.take_ready())
    do(launch(["first"]))
    do(slow)
    assert states(project) == ["done"] * 4


def test_the_metrics_of_a_failed_job_do_not_outlive_it(launch):
    opened = (queue := launch()).begin(queue.take_ready()[0])
    Context(opened.work.folder.root).log({"score": -1})
    queue.fail(opened, Failure(message="a bug"))
    again = (queue := launch()).begin(queue.take_ready()[0])
    assert again.work.folder.read_metrics()[0] == {} and again.attempt.origin != opened.attempt.origin


def test_where_does_not_relabel_a_shared_jobs_run(project, launch):
    do(launch())

    def view(*where):
        loaded = project.load(where=where)
        job = next(iter(loaded.study.jobs.values()))
        return RunView.of(job, loaded.statuses[job.key], loaded.study)

    assert view().cell == "first n=1 row=a, b"
    assert view("row=a").accepts(view().identity) and not view().accepts(view("row=a").identity)


def test_hidden_files_do_not_travel_with_a_folder(project):
    for name in ("data/a/b.txt", "data/.env", "data/.git/HEAD"):
        project.write(name, "x")
    project.plan("steps: {a: {task: toy.numbers}}")
    copy = project.load().workspace.freeze(FileOrFolder.of("data")).path
    assert [str(path.relative_to(copy)) for path in sorted(copy.rglob("*"))] == ["a", "a/b.txt"]


def test_a_shard_that_is_not_json_fails_its_job_with_a_message(tmp_path):
    class Ranges(ShardedTask, name="ranges", version=1):
        def shards(self):
            return [range(3)]

        def run_shard(self, model, shard, context):
            return {}

    with pytest.raises(JobError, match="a shard must be made of lists"):
        run_task(Ranges(), tmp_path)
