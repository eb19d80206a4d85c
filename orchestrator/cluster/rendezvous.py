"""How training workers find each other. torch's own way opens a port on every interface, without a token."""

import os
import secrets
import sys
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import ray
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig

from orchestrator.cluster import internals

_TorchBackend: Any = TorchConfig().backend_cls


def _can_use_gpu() -> bool:
    return bool(ray.get_gpu_ids()) and torch.cuda.is_available()


def _join(file: str, backend: str, rank: int, workers: int, seconds: int) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    store = dist.FileStore(file, workers)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=workers, timeout=timedelta(seconds=seconds))


class _Backend(_TorchBackend):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        workers = len(worker_group)
        backend = "nccl" if workers > 1 and all(worker_group.execute(_can_use_gpu)) else "gloo"
        if backend_config.file is None:
            super().on_start(worker_group, replace(backend_config, backend=backend))
            return
        file = f"{backend_config.file}-{secrets.token_hex(4)}"  # A store's file serves one start only.
        ray.get(
            [
                internals.start_on_rank(
                    worker_group, rank, _join, file, backend, rank, workers, backend_config.timeout_s
                )
                for rank in range(workers)
            ]
        )


@dataclass
class Rendezvous(TorchConfig):
    """Workers on one machine meet in a file and talk over loopback. Across machines they use torch's port."""

    file: str | None = None

    @property
    def backend_cls(self) -> type[_Backend]:
        return _Backend
