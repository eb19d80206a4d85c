"""What makes torch faster on a CPU: kernels in this package's modules, and here the settings of a whole process."""

import ctypes
import platform

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def tune_process(*, training: bool) -> None:
    """These cannot be taken back, so they are for a process that does nothing else."""
    # glibc hands large blocks straight back to the kernel, which then has to zero and map them anew, page by page.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    # Adam's averages for rare tokens decay into denormal numbers, on which a CPU is many times slower.
    torch.set_flush_denormal(training)
