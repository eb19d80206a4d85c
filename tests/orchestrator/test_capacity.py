"""Default resources, refusals, and the count of what is taken."""

import pytest

from orchestrator import InputError, TrainingTask
from orchestrator.launch.capacity import Capacity, Node, Request, request_for
from orchestrator.plan.study import Resources
from orchestrator.worker.work import Environment, library_versions, problem_with_node
from orchestrator.workspace.workspace import Workspace
from tests.toy_tasks import Numbers, Powers

LAPTOP = [Node("a", 2, 0, 8e9)]
GPUS = [Node("head", 4, 0, 8e9), Node("a", 32, 4, 100e9, frozenset({"A100"}))]


class Training(TrainingTask, name="training"):
    pass


@pytest.mark.parametrize(
    ("nodes", "task", "asked", "expected"),
    [
        (LAPTOP, Numbers, {}, Request(1)),
        (LAPTOP, Powers, {}, Request(2)),
        (LAPTOP, Training, {"workers": 2}, Request(1, workers=2)),
        ([Node("a", 20, 0, 8e9)], Powers, {}, Request(6)),
        (GPUS, Numbers, {}, Request(1)),
        (GPUS, Powers, {}, Request(4, 1)),
        (GPUS, Powers, {"gpus": 0.25}, Request(2, 0.25)),
        (GPUS, Powers, {"gpus": 0}, Request(8)),
        ([Node("a", 1, 1, 8e9)], Powers, {"gpus": 0.5}, Request(0.5, 0.5)),
        ([*LAPTOP, Node(None, 8, 1, 8e9)], Training, {}, Request(4, 1)),
    ],
)
def test_defaults_follow_the_shape_of_the_cluster(nodes, task, asked, expected):
    assert request_for(task, Resources(**asked), Capacity(nodes)) == expected


@pytest.mark.parametrize(
    ("nodes", "task", "asked", "message"),
    [
        (LAPTOP, Powers, {"gpus": 1}, "asks for 1 CPU, 1 GPU, but the cluster has 1 node of 2 CPUs, 0 GPUs"),
        (LAPTOP, Numbers, {"memory": "9GB"}, "9.0 GB"),
        (LAPTOP, Numbers, {"workers": 2}, "runs in one process"),
        (GPUS, Training, {"workers": 5}, "5 workers"),
        (GPUS, Training, {"workers": 2, "gpus": 0.5}, "NCCL"),
        (GPUS, Powers, {"accelerator": "A10"}, "did you mean 'A100'"),
    ],
)
def test_what_can_never_be_met_is_refused(nodes, task, asked, message):
    with pytest.raises(InputError, match=message):
        request_for(task, Resources(**asked), Capacity(nodes))


def test_room_held_for_a_large_job_is_not_given_to_small_ones():
    capacity = Capacity(LAPTOP)
    small = capacity.take(Request(1))
    assert capacity.take(Request(2)) is None
    capacity.hold(Request(2))
    assert capacity.take(Request(1)) is None
    capacity.drop_holds()
    capacity.give_back(small)
    assert capacity.take(Request(2))


def test_a_node_that_joins_is_used_and_one_that_leaves_is_not():
    capacity = Capacity(LAPTOP)
    first = capacity.take(Request(2))
    capacity.reset([Node("b", 2, 0, 8e9), *LAPTOP])
    second = capacity.take(Request(2))
    assert [capacity.node_of(first), capacity.node_of(second)] == ["a", "b"]
    capacity.reset(LAPTOP)
    capacity.give_back(second)
    assert capacity.take(Request(1)) is None


def test_a_node_that_cannot_see_the_workspace_or_its_locks_is_named(tmp_path):
    workspace = Workspace(tmp_path / "workspace")
    environment = Environment(workspace.lock, library_versions())
    assert "cannot see the workspace" in problem_with_node(environment)
    with workspace.in_use():
        assert problem_with_node(environment) is None
    assert "cannot share locks" in problem_with_node(environment)


def test_a_private_ray_keeps_to_a_batch_jobs_allocation(monkeypatch):
    from orchestrator.cluster.session import OBJECT_STORE_BYTES, _allocation

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for name, value in {"SLURM_JOB_ID": "7", "SLURM_CPUS_PER_TASK": "1", "SLURM_MEM_PER_NODE": "4096"}.items():
        monkeypatch.setenv(name, value)
    assert _allocation() == (1, 0, (4 << 30) - OBJECT_STORE_BYTES)
