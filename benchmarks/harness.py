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


def options(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--rounds", type=int, default=3)
    return parser


def set_up(arguments: argparse.Namespace) -> torch.device:
    torch.set_num_threads(arguments.threads)
    device = torch.device(arguments.device)
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    print(f"{name}, {arguments.threads} threads, torch {torch.__version__}, float32")
    return device


def own_process() -> ProcessPoolExecutor:
    """For a rival, which should neither gain nor lose by how our code sets up its process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def race(contenders: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Each one's median time. They take turns, so that a busy spell of the machine slows them alike."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            times[name].append(seconds(work))
    return {name: median(each) for name, each in times.items()}


def matrix_rate(device: torch.device) -> float:
    """Floating-point operations a second in a large float32 matrix product."""
    size = 2048 if device.type == "cpu" else 8192
    one, other, out = (torch.randn(size, size, device=device) for _ in range(3))
    return 2 * size**3 / median(seconds(lambda: torch.mm(one, other, out=out)) for _ in range(15))
