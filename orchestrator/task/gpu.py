"""Whether torch can use this machine's GPU, and if not, what to install."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from orchestrator.errors import InputError

DRIVER = Path("/proc/driver/nvidia/version")
LEAST_DRIVER = {12: 525, 13: 580}
"""By CUDA's major version."""
OLDEST_IN_CUDA_13 = (7, 5)


def gpus_are_logical() -> bool:
    """Ray was told of GPUs that this node lacks, to try out placement. Their jobs then compute on the CPU."""
    return os.environ.get("ORCHESTRATOR_LOGICAL_GPUS") == "1"


def require_gpu(index: int = 0) -> None:
    if gpus_are_logical():
        return
    import torch

    driver = None
    with suppress(OSError):
        driver = next(iter(re.findall(r"\b\d{3}\.\d+(?:\.\d+)?", DRIVER.read_text(encoding="utf-8"))), None)
    capability = torch.cuda.get_device_capability(index) if torch.cuda.is_available() else None
    if problem := gpu_problem(torch.__version__, torch.version.cuda, driver, capability, torch.cuda.get_arch_list()):
        raise InputError(f"{problem} Or give the step `resources: {{gpus: 0}}`.")


def gpu_problem(
    torch: str, cuda: str | None, driver: str | None, capability: tuple[int, int] | None, kernels: Sequence[str]
) -> str | None:
    """`capability` is None where torch finds no GPU. `kernels` are the architectures that it was built for."""
    built = [
        (found[1] == "compute", (int(found[2]), int(found[3])))
        for name in kernels
        if (found := re.match(r"(sm|compute)_(\d+)(\d)", name))
    ]
    if capability and (
        not built or any(each <= capability and (is_ptx or each[0] == capability[0]) for is_ptx, each in built)
    ):
        return None
    driver_major = int(driver.partition(".")[0]) if driver else None
    is_old = (driver_major or LEAST_DRIVER[13]) < LEAST_DRIVER[13] or (capability or (9, 0)) < OLDEST_IN_CUDA_13
    release, build = torch.partition("+")[0], "cu126" if is_old else "cu130"
    fix = f"install torch=={release}+{build} from PyTorch's own index"
    if cuda is None:
        cause = "it is built for CPUs only"
    elif capability:
        cause = f"it has no kernels for compute capability {capability[0]}.{capability[1]}"
    elif driver_major and driver_major < (least := LEAST_DRIVER.get(int(cuda.partition(".")[0]), 0)):
        cause = f"its CUDA {cuda} needs driver {least} or later"
    else:
        cause, fix = "it finds none", "check that `nvidia-smi` works there, and CUDA_VISIBLE_DEVICES"
    if driver_major and driver_major < LEAST_DRIVER[12]:
        fix = f"update the driver to {LEAST_DRIVER[13]} or later"
    return f"torch {torch} cannot use the GPU ({f'driver {driver}' if driver else 'no NVIDIA driver'}): {cause}; {fix}."
