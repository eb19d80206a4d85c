"""What the benchmarks share: their options, fair timing, and the machine's matrix rate."""

import argparse
import multiprocessing
import os
import platform
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import torch
from torch.utils.flop_counter import FlopCounterMode

from models.cpu import tune_process


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def set_up(arguments: argparse.Namespace, *, training: bool = True) -> torch.device:
    """As a launch sets up its workers."""
    tune_process(training=training)
    torch.set_num_threads(arguments.threads)
    device = torch.device(arguments.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(f"{name}, {arguments.threads} threads, torch {torch.__version__}")
    return device


def own_process() -> ProcessPoolExecutor:
    """For a rival, which should neither gain nor lose by how our code sets up its process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


_prepared: list[Callable[[], object]] = []


def _prepare(threads: int, prepare: Callable[..., Callable[[], object]], *arguments: object) -> None:
    torch.set_num_threads(threads)
    _prepared.append(prepare(*arguments))


def _work() -> None:
    seconds(_prepared[0])


class Rival:
    """Work that `prepare(*arguments)` returns, done in a process of its own at each call."""

    def __init__(self, threads: int, prepare: Callable[..., Callable[[], object]], *arguments: object) -> None:
        self._process = own_process()
        self._process.submit(_prepare, threads, prepare, *arguments).result()

    def __call__(self) -> None:
        self._process.submit(_work).result()


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def race(contenders: Mapping[str, Callable[[], object]], rounds: int, *, warm_up: bool = False) -> dict[str, float]:
    """Each one's median time. They take turns, so that a busy spell of the machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds + warm_up):
        for name, work in contenders.items():
            times[name].append(seconds(work))
    return {name: median(each[warm_up:]) for name, each in times.items()}


def matrix_share(work: Callable[[], object], taken: float, device: torch.device) -> str:
    """The work's operations in matrix products a second, as a share of the rate of one large product."""
    rate = matrix_rate(device)
    return f"{operations(work) / taken / rate:.0%} of the matrix rate of {rate / 1e9:,.0f} GFLOP/s"


def operations(work: Callable[[], object]) -> int:
    with FlopCounterMode(display=False, custom_mapping=_UNCOUNTED) as counter:
        work()
    return int(counter.get_total_flops())


def _product(_: object, one: torch.Size, other: torch.Size, **__: object) -> int:
    return 2 * one.numel() * other[1]


def _attention(queries: torch.Size, keys: torch.Size, *_: object, **__: object) -> int:
    return 4 * queries.numel() * keys[2]


def _attention_backward(_: object, *shapes: torch.Size, **__: object) -> int:
    return 2 * _attention(*shapes)


_UNCOUNTED: dict[object, Callable[..., int]] = {
    torch.ops.aten.addmm_: _product,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
}
"""Operations for which torch's counter has no formula."""


def matrix_rate(device: torch.device, dtype: torch.dtype = torch.float32) -> float:
    """Floating-point operations a second in a large matrix product."""
    size = 2048 if device.type == "cpu" else 8192
    one, other, out = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(3))
    return 2 * size**3 / median(seconds(lambda: torch.mm(one, other, out=out)) for _ in range(15))
