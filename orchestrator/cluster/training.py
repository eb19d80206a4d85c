"""Runs a training of several workers through Ray Train. Checkpoints and retries are ours."""

import ipaddress
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import ray

from orchestrator.launch.capacity import Request
from orchestrator.worker.run import LOST_A_PEER, Placement, run_rank
from orchestrator.worker.work import Done, Interrupted, Lost, Outcome, Work
from orchestrator.workspace.jobs import Failure


def own_placement(rank: int = 0, workers: int = 1) -> Placement:
    ids = tuple(str(each) for each in ray.get_gpu_ids())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return Placement(ray.get_runtime_context().get_node_id(), ids, tuple(map(visible.index, ids)), rank, workers)


class Ended(Exception):
    """Carries a worker's outcome. It has to be raised, or the other workers would wait for this one for ever."""


def _train_on_worker(work: Work) -> Outcome:
    import ray.train
    import torch.distributed as dist

    context = ray.train.get_context()
    outcome = run_rank(work, own_placement(context.get_world_rank(), context.get_world_size()))
    if not isinstance(outcome, Done):
        raise Ended(outcome)
    everyone: list[Any] = [outcome.hardware] * context.get_world_size()
    dist.all_gather_object(everyone, outcome.hardware)
    return replace(outcome, hardware=tuple(place for places in everyone for place in places))


def fit(work: Work, request: Request, labels: dict[str, str] | None) -> Outcome:
    from ray.train import RunConfig, ScalingConfig, TrainingFailedError
    from ray.train.torch import TorchTrainer

    from orchestrator.cluster.rendezvous import Rendezvous

    resources = {"CPU": request.cpus, "GPU": request.gpus, "memory": request.memory}
    one_machine = ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback
    train: Any = lambda: _train_on_worker(work)  # noqa: E731 (Ray Train counts the parameters, so a partial will not do)
    trainer: Any = TorchTrainer(
        train,
        torch_config=Rendezvous(file=str(work.folder.scratch / "rendezvous") if one_machine else None),
        scaling_config=ScalingConfig(
            num_workers=request.workers,
            use_gpu=request.gpus > 0,
            resources_per_worker={name: amount for name, amount in resources.items() if amount},
            accelerator_type=request.accelerator,
            label_selector=labels,  # type: ignore[call-arg]
        ),
        run_config=RunConfig(name=f"train-{work.folder.root.name}", storage_path=str(work.folder.scratch)),
    )
    try:
        # On the main thread, `fit` installs a signal handler that keeps its controller alive for good.
        with ThreadPoolExecutor(1) as thread:
            outcome: Outcome = thread.submit(trainer.fit).result().return_value
    except TrainingFailedError as error:
        return _outcome_of(error)
    return outcome


def _outcome_of(error: Exception) -> Outcome:
    """One worker's end takes the others with it, so the outcome that explains the rest is the one that counts."""
    failures = getattr(error, "worker_failures", {}).values()
    outcomes: list[Outcome] = [failure.args[0] for failure in failures if isinstance(failure, Ended)]
    for kind in (Failure, Interrupted, Lost):
        for outcome in outcomes:
            if isinstance(outcome, kind) and outcome != LOST_A_PEER:
                return outcome
    return Lost("a training worker or its node died" if failures else str(error).strip().splitlines()[-1][:300])
