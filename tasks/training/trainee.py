"""What the training loop needs from a model and its data."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn


def seed_from(*parts: object) -> int:
    """Every random draw starts from the seed and its own place in the training, so no generator's state is saved."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


@dataclass(frozen=True)
class Batch:
    """One step's examples, over all workers."""

    examples: NDArray[np.int64]
    tokens: int
    """How many tokens are predicted. The loss is divided by this."""
    epoch: int = 0
    window: range = range(0)
    """Where examples are streams: the stretch of them that this step reads."""
    rate_scale: float = 1.0


class Trainee(nn.Module, ABC):
    """A network with its data. It is written for one device, and knows nothing of workers."""

    network: nn.Module
    rows_at_once = 1 << 30
    """The default micro-batch."""
    counts: Sequence[str] = ()
    """What `forward` counts besides nats."""

    @abstractmethod
    def batches(self, epoch: int) -> list[Batch]:
        """An epoch's batches, which depend on the seed and the epoch alone."""

    @abstractmethod
    def validation_batches(self) -> list[Batch]: ...

    @abstractmethod
    def forward(self, batch: Batch, rows: slice) -> tuple[Tensor, Tensor]:
        """For some rows of a batch: the summed loss, and a vector of the summed nats and then the `counts`.

        In `eval` mode, the batch is a validation batch.
        """

    @abstractmethod
    def describe(self, folder: Path) -> None:
        """Write all but the weights that a saved model consists of."""

    def figures(self, counts: Mapping[str, float]) -> dict[str, float]:
        """What to report, from the summed `counts`."""
        return {}

    def carried(self) -> dict[str, Tensor]:
        """The state that goes from one step to the next, with a row for each row of a batch. It is changed in place."""
        return {}

    def compile_network(self) -> None:
        self.network.compile()
