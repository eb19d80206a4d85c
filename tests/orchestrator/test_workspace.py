"""What a workspace holds to be done, across crashes."""

import shutil
from types import SimpleNamespace

import pytest

from orchestrator import Context, InputError
from orchestrator.task.keys import Identity
from orchestrator.workspace.jobs import DISK_FULL, Failure, Manifest
from orchestrator.workspace.status import status_of
from orchestrator.workspace.workspace import Workspace


@pytest.fixture
def store(tmp_path):
    workspace = Workspace(tmp_path)
    with workspace.in_use():
        yield workspace.job("key")


def begin(store, inputs=None, forced=False):
    return store.begin(inputs or {}, {}, forced=forced, keep_output=True)[0]


def status_at(store, inputs):
    """Of a job that reads these editions. With None, its input is not done."""
    job = SimpleNamespace(key="key", inputs=["input"] * (inputs != {}), identity=Identity({}, {}))
    results = {key: SimpleNamespace(edition=edition) for key, edition in (inputs or {}).items()}
    return status_of(Workspace(store.root.parents[1]), job, results)


def checkpoint(store, attempt, step):
    with Context(store.folder(attempt).root).saving_checkpoint(step) as folder:
        (folder / "state").write_text(str(step))


def commit(store, attempt):
    (store.folder(attempt).output / "result").touch()
    store.commit(
        Manifest(identity={}, attempt=attempt, files=["result"], finished=0, resources={}, hardware=[], libraries={})
    )


def test_a_job_goes_through_its_states(store):
    assert status_at(store, {}).state == "pending"
    with store.try_lock():
        attempt = begin(store)
        assert status_at(store, {}).state == "running"
        assert store.try_lock() is None
    assert status_at(store, {}).state == "interrupted"
    store.fail(attempt, Failure(message="no"))
    assert status_at(store, {}).state == "failed"
    commit(store, begin(store))
    assert status_at(store, {}).state == "done"


def test_resuming_moves_the_saved_work_out_of_reach_of_stray_workers(store):
    first = begin(store)
    checkpoint(store, first, 5)
    second = begin(store)
    assert (second.origin, store.folder(second).saved()) == (first.id, "a checkpoint at step 5")
    with pytest.raises(FileNotFoundError):
        checkpoint(store, first, 6)


def test_a_crash_between_the_record_and_the_move_loses_nothing(store):
    first = begin(store)
    checkpoint(store, first, 5)
    store.folder(begin(store)).root.rename(store.folder(first).root)
    assert store.folder(begin(store)).saved() == "a checkpoint at step 5"


def test_work_holds_only_while_its_input_attempts_do(store):
    checkpoint(store, begin(store, {"input": "old"}), 5)
    assert status_at(store, {"input": "new"}).state == "pending"
    attempt = begin(store, {"input": "new"})
    assert store.folder(attempt).saved() == ""
    commit(store, attempt)
    assert [status_at(store, inputs).state for inputs in ({"input": "new"}, {"input": "newer"}, None)] == [
        "done",
        "pending",
        "pending",
    ]


def test_the_old_result_stays_until_a_forced_one_commits(store):
    commit(store, old := begin(store))
    checkpoint(store, begin(store, forced=True), 5)
    assert status_at(store, {}).result.attempt == old
    resumed = begin(store, forced=True)
    assert store.folder(resumed).saved() == "a checkpoint at step 5"
    commit(store, resumed)
    assert status_at(store, {}).result.attempt == resumed


def test_force_drops_unforced_progress(store):
    checkpoint(store, begin(store), 5)
    assert store.folder(begin(store, forced=True)).saved() == ""


@pytest.mark.parametrize(
    "delete", [lambda folder: shutil.rmtree(folder.root), lambda folder: (folder.output / "result").unlink()]
)
def test_what_is_deleted_by_hand_is_not_done(store, delete):
    commit(store, attempt := begin(store))
    delete(store.folder(attempt))
    assert status_at(store, {}).state == "pending"


def test_a_line_of_metrics_torn_by_a_crash_spoils_no_other(store):
    folder = store.folder(begin(store))
    Context(folder.root).log({"loss": 3}, 1)
    with folder.metrics.open("a") as file:
        file.write('{"step": 2, "ti')
    folder = store.folder(begin(store))
    Context(folder.root).log({"loss": 2}, 2)
    assert {at: point.value for at, point in folder.read_metrics()[0].items()} == {("loss", 1): 3, ("loss", 2): 2}


def test_a_job_that_fills_the_disk_gives_back_what_it_half_wrote(store):
    attempt = begin(store)
    (store.folder(attempt).output / "huge").touch()
    store.fail(attempt, DISK_FULL)
    assert status_at(store, {}).state == "failed" and not list(store.root.rglob("huge"))


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "workspace.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="has format 99"):
        Workspace(tmp_path)
