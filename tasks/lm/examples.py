"""A language model in training on shuffled examples, each of which it reads from its start."""

from abc import abstractmethod
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from orchestrator import InputError
from tasks.data.tokens import NO_TARGET, Examples, examples_file
from tasks.training.settings import Training
from tasks.training.trainee import Batch, Trainee, seed_from


class ExamplesTrainee(Trainee):
    def __init__(self, corpus: Path, length: int, settings: Training) -> None:
        super().__init__()
        self._train, self._valid = (Examples(corpus, split, length) for split in ("train", "valid"))
        self._settings = settings
        if not examples_file(corpus, "train").exists() and (tokens := self._train.targets.sum()) < length:
            raise InputError(
                f"the training text has {tokens} tokens, fewer than the context of {length}; "
                "use more text or a smaller `model.context`."
            )

    @abstractmethod
    def loss(self, inputs: Tensor, targets: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss and nats at the places that are `counted`. All three are (rows, length)."""

    def _batches(self, examples: Examples, order: NDArray[np.int64]) -> list[Batch]:
        size = self._settings.batch_size
        groups = (order[at : at + size] for at in range(0, len(order), size))
        return [Batch(group, int(examples.targets[group].sum())) for group in groups]

    def batches(self, epoch: int) -> list[Batch]:
        generator = np.random.default_rng(seed_from(self._settings.seed, epoch))
        return self._batches(self._train, generator.permutation(len(self._train.targets)))

    def validation_batches(self) -> list[Batch]:
        return self._batches(self._valid, np.arange(len(self._valid.targets)))

    def forward(self, batch: Batch, rows: slice) -> tuple[Tensor, Tensor]:
        examples, device = self._train if self.training else self._valid, next(self.parameters()).device
        inputs, targets = (torch.from_numpy(each).to(device) for each in examples.take(batch.examples[rows]))
        loss, nats = self.loss(inputs, targets, targets != NO_TARGET)
        return loss, nats[None]
