"""The translator in training: batches of pairs of like length, mixed with memory by a rollout."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from torch import Tensor

from models.translation import PAD
from models.translation.memory import MemoryRule
from models.translation.network import Translator, TranslatorConfig
from models.translation.rollout import reference_loss, roll_out
from tasks.mt.model import TranslationModel
from tasks.mt.subwords import Subwords
from tasks.training.settings import Training
from tasks.training.trainee import Batch, Trainee, seed_from

VALIDATION_BATCH = 256


class Sentences:
    """One side of a split, as ids end to end."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        lists = column.combine_chunks()
        self._ids, self._starts = lists.values.to_numpy(), lists.offsets.to_numpy()
        self.lengths = np.diff(self._starts)

    def padded(self, rows: NDArray[np.int64]) -> Tensor:
        within = np.arange(self.lengths[rows].max())
        ids = self._ids.take(self._starts[rows, None] + within, mode="clip")
        return torch.from_numpy(np.where(within < self.lengths[rows, None], ids, PAD))


def read_split(corpus: Path, split: str) -> tuple[Sentences, Sentences]:
    table = pq.read_table(corpus / "tokens" / f"{split}.parquet", partitioning=None)
    return Sentences(table["source"]), Sentences(table["target"])


class TranslationTrainee(Trainee):
    network: Translator
    counts = ("sentences", "memory_tokens", "memory_places")

    def __init__(
        self, folder: Path, model: dict[str, Any], rule: MemoryRule, smoothing: float, settings: Training
    ) -> None:
        super().__init__()
        subwords = Subwords.load(folder / "tokens")
        sizes = subwords.source.get_vocab_size(), subwords.target.get_vocab_size()
        self.network = Translator(TranslatorConfig(*sizes, **model))
        self._model = TranslationModel(self.network, rule, subwords)
        self._settings, self._smoothing = settings, smoothing
        self._train = read_split(folder, "train")
        self._valid = read_split(folder, "valid") if (folder / "tokens" / "valid.parquet").exists() else None

    @staticmethod
    def _by_length(pairs: tuple[Sentences, Sentences], ties: NDArray[np.int64], size: int, epoch: int) -> list[Batch]:
        sources, targets = (side.lengths for side in pairs)
        # Sources run up for one target length and down for the next, so a batch that spans both has little padding.
        order = np.lexsort([ties, np.where(targets % 2, sources, -sources), targets])
        groups = (order[at : at + size] for at in range(0, len(order), size))
        return [Batch(group, int(targets[group].sum()) - len(group), epoch) for group in groups]

    def batches(self, epoch: int) -> list[Batch]:
        generator = np.random.default_rng(seed_from(self._settings.seed, epoch))
        batches = self._by_length(
            self._train, generator.permutation(len(self._train[0].lengths)), self._settings.batch_size, epoch
        )
        return [batches[index] for index in generator.permutation(len(batches))]

    def validation_batches(self) -> list[Batch]:
        return (
            self._by_length(self._valid, np.arange(len(self._valid[0].lengths)), VALIDATION_BATCH, -1)
            if self._valid
            else []
        )

    def forward(self, batch: Batch, rows: slice) -> tuple[Tensor, Tensor]:
        examples, rule = batch.examples[rows], self._model.rule
        pairs = self._valid if self._valid and not self.training else self._train
        source, reference = (side.padded(examples).to(self.network.device) for side in pairs)
        seeds = np.array(
            [seed_from(self._settings.seed, batch.epoch, each) for each in examples.tolist()], dtype=np.uint64
        )
        encoded = self.network.encode(source)
        tokens, flags = roll_out(self.network, rule, encoded, reference, seeds)
        loss, nats = reference_loss(self.network, rule, encoded, tokens, flags, self._smoothing)
        # A write's place is the share of the sentence's words that came before it.
        places = ((~flags).cumsum(1) - 1).clamp(min=0) / (reference.count_nonzero(1)[:, None] - 2).clamp(min=1)
        counts = [nats, nats.new_tensor(len(examples)), flags.sum(), (places * flags).sum()]
        return loss, torch.stack([count.double() for count in counts])

    def figures(self, counts: Mapping[str, float]) -> dict[str, float]:
        if not self._model.rule.size:
            return {}
        fill = {"memory_fill": counts["memory_tokens"] / counts["sentences"] / self._model.rule.size}
        return fill | (
            {"memory_place": counts["memory_places"] / counts["memory_tokens"]} if counts["memory_tokens"] else {}
        )

    def describe(self, folder: Path) -> None:
        self._model.describe(folder)

    def compile_network(self) -> None:
        for layer in self.network.encoder:
            layer.compile(dynamic=True)
