"""What the training loop needs from a model and its data."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from models.weights import WEIGHTS_FILE, gathered, tensors_of
from tasks.data.tokenizers import Vocabulary
from tasks.training.settings import Training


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
    predicts_tokens = True
    """Whether its loss is a cross-entropy, which has a perplexity."""
    counts: Sequence[str] = ()
    """What `forward` counts besides nats."""
    sharded: Sequence[nn.Module] = ()
    """For FSDP, the blocks whose weights are gathered one at a time. Without any, each worker has all weights."""
    resumes_from = WEIGHTS_FILE
    """The file that holds what training `changes`."""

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

    def changes(self) -> dict[str, Tensor]:
        return tensors_of(self.network)

    def snapshot(self) -> dict[str, dict[str, Tensor]]:
        """The weights of a saved model, by file. Every worker calls this."""
        return {WEIGHTS_FILE: gathered(self.changes())}

    def figures(self, counts: Mapping[str, float]) -> dict[str, float]:
        """What to report, from the summed `counts`."""
        return {}

    def scores(self) -> dict[str, Callable[[], float]]:
        """What else a validation measures, in `eval` mode."""
        return {}

    def first_loss(self, at_once: int) -> float | None:
        """What divergence is judged by, where the first batch's loss says too little about the others'."""
        return None

    def carried(self) -> dict[str, Tensor]:
        """The state that goes from one step to the next, with a row for each row of a batch. It is changed in place."""
        return {}

    def compile_network(self) -> None:
        self.network.compile()


class ExampleTrainee(Trainee):
    """A user's own network, on shuffled batches of examples that each count the same."""

    def __init__(
        self,
        network: nn.Module,
        examples: Mapping[str, Any],
        loss: Callable[[nn.Module, Any], Tensor],
        collate: Callable[[list[Any]], Any],
        tokenizer: Path | None,
        settings: Training,
    ) -> None:
        super().__init__()
        self.network, self.predicts_tokens = network, tokenizer is not None
        self._examples, self._loss, self._collate, self._tokenizer = examples, loss, collate, tokenizer
        self._settings = settings

    def _batches(self, order: NDArray[np.int64]) -> list[Batch]:
        size = self._settings.batch_size
        return [Batch(group, len(group)) for group in (order[at : at + size] for at in range(0, len(order), size))]

    def batches(self, epoch: int) -> list[Batch]:
        generator = np.random.default_rng(seed_from(self._settings.seed, epoch))
        return self._batches(generator.permutation(len(self._examples["train"])))

    def validation_batches(self) -> list[Batch]:
        return self._batches(np.arange(len(self._examples["valid"])))

    def forward(self, batch: Batch, rows: slice) -> tuple[Tensor, Tensor]:
        examples, chosen = self._examples["train" if self.training else "valid"], batch.examples[rows].tolist()
        inputs = _like(next(self.network.parameters()), self._collate([examples[index] for index in chosen]))
        loss = self._loss(self.network, inputs).mean() * len(chosen)
        return loss, loss.detach()[None]

    @torch.no_grad()
    def first_loss(self, at_once: int) -> float:
        """The highest of some batches'."""
        self.train().network.eval()
        batches = self.batches(0)[:16]
        parts = [
            [self(batch, slice(at, at + at_once))[0] for at in range(0, batch.tokens, at_once)] for batch in batches
        ]
        self.train()
        return max(float(sum(losses)) / batch.tokens for losses, batch in zip(parts, batches, strict=True))

    def describe(self, folder: Path) -> None:
        if self._tokenizer:
            Vocabulary.of(self._tokenizer).save(folder)


def _like(parameter: Tensor, value: Any) -> Any:
    """A batch on the network's device, and its floating-point numbers in the network's type."""
    if isinstance(value, Tensor):
        return value.to(parameter.device, parameter.dtype if value.is_floating_point() else None)
    if isinstance(value, Mapping):
        return {name: _like(parameter, each) for name, each in value.items()}
    return [_like(parameter, each) for each in value] if isinstance(value, list | tuple) else value
