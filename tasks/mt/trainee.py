"""The translator in training: batches of pairs of like length, mixed with memory by a rollout."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from numpy.typing import NDArray
from tokenizers import Tokenizer
from torch import Tensor

from models.translation import PAD
from models.translation.memory import MemoryRule
from models.translation.network import Translator, TranslatorConfig
from models.translation.rollout import reference_loss, roll_out
from models.translation.search import Search
from tasks.mt.metrics import CorpusMetric, tokenization_for
from tasks.mt.model import TranslationModel
from tasks.mt.subwords import Subwords
from tasks.training.trainee import Batch, Trainee, seed_from

VALIDATION_BATCH = 256
TRANSLATED_PAIRS = 3000
"""At most, evenly spread, for a validation's BLEU."""


@dataclass(frozen=True)
class Recipe:
    seed: int
    batch_size: int
    batch_tokens: int | None
    label_smoothing: float
    bpe_dropout: float
    best_by: str


class Sentences:
    """One side of a split, as ids end to end."""

    def __init__(self, ids: NDArray[np.int64], starts: NDArray[np.int64]) -> None:
        self._ids, self._starts, self.lengths = ids, starts, np.diff(starts)

    def lists(self) -> list[list[int]]:
        return [each.tolist() for each in np.split(self._ids, self._starts[1:-1])]

    def split_up(self, halves: NDArray[np.int64], chance: float, generator: np.random.Generator) -> "Sentences":
        """BPE-dropout by undoing merges, since that of `tokenizers` takes no seed. Each half may be split again."""
        ids, starts, open_to_it = self._ids, self._starts, np.ones(len(self._ids), bool)
        while (split := open_to_it & (halves[ids, 0] != PAD) & (generator.random(len(ids)) < chance)).any():
            places, parts = np.append(0, (1 + split).cumsum()), halves[ids[split]]
            ids, starts, open_to_it = ids.repeat(1 + split), places[starts], split.repeat(1 + split)
            ids[places[:-1][split, None] + [0, 1]] = parts
        return Sentences(ids, starts)

    def padded(self, rows: NDArray[np.int64]) -> Tensor:
        within = np.arange(self.lengths[rows].max())
        ids = self._ids.take(self._starts[rows, None] + within, mode="clip")
        return torch.from_numpy(np.where(within < self.lengths[rows, None], ids, PAD))


def read_split(corpus: Path, split: str) -> tuple[Sentences, Sentences]:
    table = pq.read_table(corpus / "tokens" / f"{split}.parquet", partitioning=None)
    source, target = (table[side].combine_chunks() for side in ("source", "target"))
    return (
        Sentences(source.values.to_numpy(), source.offsets.to_numpy()),
        Sentences(target.values.to_numpy(), target.offsets.to_numpy()),
    )


def _halves(tokenizer: Tokenizer) -> NDArray[np.int64]:
    """(vocabulary, 2): the tokens that each was merged from; padding for one that was not."""
    model = json.loads(tokenizer.to_str())["model"]
    ids, halves = model["vocab"], np.full((tokenizer.get_vocab_size(), 2), PAD)
    for left, right in reversed(model["merges"]):
        halves[ids[left + right]] = ids[left], ids[right]
    return halves


class TranslationTrainee(Trainee):
    network: Translator
    counts = ("sentences", "memory_tokens", "memory_places")

    def __init__(self, folder: Path, model: dict[str, Any], rule: MemoryRule, recipe: Recipe) -> None:
        super().__init__()
        subwords = Subwords.load(folder / "tokens")
        sizes = subwords.source.get_vocab_size(), subwords.target.get_vocab_size()
        self.network = Translator(TranslatorConfig(*sizes, **model))
        self._model = TranslationModel(self.network, rule, subwords)
        self._recipe, self._train = recipe, read_split(folder, "train")
        self._latest: dict[int, tuple[Sentences, Sentences]] = {}
        self._valid = read_split(folder, "valid") if (folder / "tokens" / "valid.parquet").exists() else None

    def _pairs(self, epoch: int) -> tuple[Sentences, Sentences]:
        if not (chance := self._recipe.bpe_dropout):
            return self._train
        if epoch not in self._latest:
            generator, subwords = (
                np.random.default_rng(seed_from(self._recipe.seed, epoch, "BPE")),
                self._model.subwords,
            )
            sides = zip(self._train, (subwords.source, subwords.target), strict=True)
            source, target = (side.split_up(_halves(tokenizer), chance, generator) for side, tokenizer in sides)
            self._latest = {epoch: (source, target)}
        return self._latest[epoch]

    @staticmethod
    def _by_length(
        pairs: tuple[Sentences, Sentences], ties: NDArray[np.int64], size: int, epoch: int, tokens: int | None = None
    ) -> list[Batch]:
        sources, targets = (side.lengths for side in pairs)
        # Sources run up for one target length and down for the next, so a batch that spans both has little padding.
        order = np.lexsort([ties, np.where(targets % 2, sources, -sources), targets])
        numbers = ((targets[order] - 1).cumsum() - 1) // tokens if tokens else np.arange(len(order)) // size
        groups = np.split(order, np.flatnonzero(np.diff(numbers)) + 1)
        return [Batch(group, int(targets[group].sum()) - len(group), epoch) for group in groups]

    def batches(self, epoch: int) -> list[Batch]:
        recipe, generator = self._recipe, np.random.default_rng(seed_from(self._recipe.seed, epoch))
        ties = generator.permutation(len(self._train[0].lengths))
        batches = self._by_length(self._pairs(epoch), ties, recipe.batch_size, epoch, recipe.batch_tokens)
        return [batches[index] for index in generator.permutation(len(batches))]

    def validation_batches(self) -> list[Batch]:
        return (
            self._by_length(self._valid, np.arange(len(self._valid[0].lengths)), VALIDATION_BATCH, -1)
            if self._valid
            else []
        )

    def forward(self, batch: Batch, rows: slice) -> tuple[Tensor, Tensor]:
        examples, rule = batch.examples[rows], self._model.rule
        pairs = self._valid if self._valid and not self.training else self._pairs(batch.epoch)
        source, reference = (side.padded(examples).to(self.network.device) for side in pairs)
        seeds = np.array(
            [seed_from(self._recipe.seed, batch.epoch, each) for each in examples.tolist()], dtype=np.uint64
        )
        encoded = self.network.encode(source)
        tokens, flags = roll_out(self.network, rule, encoded, reference, seeds)
        loss, nats = reference_loss(self.network, rule, encoded, tokens, flags, self._recipe.label_smoothing)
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

    def scores(self) -> dict[str, Callable[[], float]]:
        return {"bleu": self._bleu} if self._recipe.best_by == "bleu" else {}

    def _bleu(self) -> float:
        assert self._valid
        model, stride = self._model, -(-len(self._valid[0].lengths) // TRANSLATED_PAIRS)
        sources, targets = (side.lists()[::stride] for side in self._valid)
        hypotheses = [model.hypothesis(each) for each in model.translate(sources, 0, Search())]
        references = [model.subwords.spell(ids[1:-1]).strip() for ids in targets]
        metric = CorpusMetric("bleu", tokenization_for(references))
        return metric.score(metric.statistics(hypotheses, references).sum(0))

    def describe(self, folder: Path) -> None:
        self._model.describe(folder)

    def compile_network(self) -> None:
        for layer in self.network.encoder:
            layer.compile(dynamic=True)
