"""The training loop on two workers, joined by a real process group."""

import json

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from orchestrator import Context, run_task
from tasks.training.stepper import ProcessGroup
from tests.trainings import KINDS, Line, crashing_at, weights

# Adam's tiny default epsilon would blow up the rounding in gradients that should be zero.
EXACT = {"dropout": 0, "precision": "float64", "epsilon": 1e-4, "checkpoint_seconds": 1e-9}


def work(rank, folder, jobs):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    for task, root in jobs:
        (root / "output").mkdir(parents=True, exist_ok=True)
        task.run(Context(root, rank=rank, workers=2))
    dist.destroy_process_group()


@pytest.fixture(scope="module")
def results(trainings, tmp_path_factory):
    """For each kind, the outputs of one worker, of two, and of two that took over from one in mid-epoch."""
    folder, jobs, outputs = tmp_path_factory.mktemp("workers"), [], {}
    own = Line(epochs=2, batch_size=3, precision="float64", checkpoint_seconds=1e-9)
    large = {"fsdp": True, "activation_checkpointing": True, "micro_batch_size": 5}
    tasks = {kind: trainings.task(kind, **EXACT) for kind in (*KINDS, "vectors", "gpt_neox")}
    tasks |= {"own": own, "fsdp": trainings.task("gpt_neox", **EXACT, **large)}
    tasks["fsdp with memory"] = trainings.task("vectors", **EXACT, **large)
    for kind, task in tasks.items():
        with crashing_at(4):
            run_task(task, folder / "taken-over" / kind)
        (begun,) = (folder / "taken-over" / kind).iterdir()
        jobs += [(task, folder / kind), (task, begun)]
        outputs[kind] = run_task(task, folder / "alone").folder, folder / kind / "output", begun / "output"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(work, (folder, jobs), nprocs=2)
    return outputs


@pytest.mark.parametrize("kind", [*KINDS, "own", "vectors", "gpt_neox", "fsdp", "fsdp with memory"])
@pytest.mark.parametrize("case", [1, 2], ids=["two workers", "one worker, then two"])
def test_workers_see_every_example_once_and_get_the_gradients_of_one(results, kind, case):
    alone, together = results[kind][0], results[kind][case]
    torch.testing.assert_close(weights(together), weights(alone), atol=1e-9, rtol=0)
    # Adam's moments are running means of the gradients, so unlike the weights they would show a wrong scale.
    torch.testing.assert_close(
        *(load_file(each / "state/optimizer.safetensors") for each in (together, alone)), atol=1e-9, rtol=0
    )
    histories = [json.loads((each / "state/progress.json").read_text())["history"] for each in (together, alone)]
    torch.testing.assert_close(*histories, atol=1e-6, rtol=0)


def test_a_batch_of_one_leaves_a_worker_without_rows(trainings):
    assert 1 in [len(batch.examples) for batch in trainings.task("translator").trainee().batches(0)]
    assert [ProcessGroup(rank, 2, torch.device("cpu")).parts(1, 8) for rank in (0, 1)] == [[slice(0, 1)], []]
