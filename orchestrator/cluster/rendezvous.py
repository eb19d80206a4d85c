"""How training workers find each other. torch's own way opens a port on every interface, without a token."""

import os
import secrets
import sys
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any

import psutil
import ray
import torch
import torch.distributed as dist
from ray.train.torch import TorchConfig

from orchestrator.cluster import internals

_TorchBackend: Any = TorchConfig().backend_cls


def _can_use_gpu() -> bool:
    return bool(ray.get_gpu_ids()) and torch.cuda.is_available()


def _use_rays_interface() -> None:
    """gloo would bind to what the host's name resolves to, which on Debian and Ubuntu is 127.0.1.1."""
    own = ray.util.get_node_ip_address()
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == own for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)


def _join(file: str, backend: str, rank: int, workers: int, seconds: int) -> None:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NODE_RANK="0")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(workers), LOCAL_WORLD_SIZE=str(workers))
    store = dist.FileStore(file, workers)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=workers, timeout=timedelta(seconds=seconds))


class _Backend(_TorchBackend):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        workers = len(worker_group)
        backend = "cpu:gloo,cuda:nccl" if all(worker_group.execute(_can_use_gpu)) else "gloo"
        if backend_config.file is None:
            worker_group.execute(_use_rays_interface)
            super().on_start(worker_group, replace(backend_config, backend=backend))
            return
        file = f"{backend_config.file}-{secrets.token_hex(4)}"  # A store's file serves one start only.
        joins = [(_join, file, backend, rank, workers, backend_config.timeout_s) for rank in range(workers)]
        ray.get([internals.start_on_rank(worker_group, rank, *join) for rank, join in enumerate(joins)])


@dataclass
class Rendezvous(TorchConfig):
    """Workers on one machine meet in a file and talk over loopback. Across machines they use torch's port."""

    file: str | None = None

    @property
    def backend_cls(self) -> type[_Backend]:
        return _Backend
