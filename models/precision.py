"""Keeps float32 what it says."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default cuDNN runs a float32 LSTM in TF32, with ten bits of mantissa. The backward pass needs this too."""
    cudnn: Any = torch.backends.cudnn
    before, cudnn.rnn.fp32_precision = cudnn.rnn.fp32_precision, "ieee"
    try:
        yield
    finally:
        cudnn.rnn.fp32_precision = before
