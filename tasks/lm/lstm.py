"""The AWD-LSTM in training: the text as parallel streams, read in windows of varied length with the state carried."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models import awd_lstm
from orchestrator import InputError
from tasks.data.tokenizers import Vocabulary
from tasks.data.tokens import read_tokens
from tasks.lm.architectures import AwdLstm
from tasks.lm.examples import ExamplesTrainee
from tasks.training.settings import Training
from tasks.training.trainee import Batch, Trainee, seed_from

VALIDATION_STREAMS = 16
COUNTED_AT_ONCE = 1 << 24
# Merity et al.'s windows: of half the length one time in twenty, and then varied by a normal of this deviation.
HALF_WINDOWS, WINDOW_DEVIATION, SHORTEST_WINDOW = 0.05, 5, 5


def new_lstm(model: AwdLstm, vocabulary_size: int) -> awd_lstm.AwdLstm:
    return awd_lstm.AwdLstm(awd_lstm.LstmConfig(vocabulary_size, **model.model_dump(exclude={"kind", "context"})))


class LstmTrainee(Trainee):
    network: awd_lstm.AwdLstm

    def __init__(
        self,
        network: awd_lstm.AwdLstm,
        vocabulary: Vocabulary,
        train: NDArray[np.integer],
        valid: NDArray[np.integer],
        window: int,
        streams: int,
        seed: int,
    ) -> None:
        super().__init__()
        self.network = network
        self._vocabulary, self._window, self._seed = vocabulary, window, seed
        self._texts = {True: train, False: valid}
        self._streams = {True: streams, False: max(1, min(VALIDATION_STREAMS, len(valid) // window))}
        self._states: dict[bool, dict[str, Tensor]] = {}
        """Like the two above, by whether it is for training."""

    @classmethod
    def build(cls, model: AwdLstm, corpus: Path, settings: Training) -> Self:
        vocabulary, train = Vocabulary.of(corpus / "tokenizer"), read_tokens(corpus, "train")
        if len(train) - 1 < (least := max(model.context, settings.batch_size)):
            raise InputError(
                f"the training text has {len(train) - 1} tokens, fewer than the context or the batch size ({least}); "
                "use more text, or make them smaller."
            )
        valid = read_tokens(corpus, "valid")
        network, parts = new_lstm(model, vocabulary.size), np.array_split(train, 1 + len(train) // COUNTED_AT_ONCE)
        network.start_from_counts(torch.tensor(sum(np.bincount(part, minlength=vocabulary.size) for part in parts)))
        return cls(network, vocabulary, train, valid, model.context, settings.batch_size, settings.seed)

    def _batches(self, training: bool, generator: np.random.Generator | None) -> list[Batch]:
        """An example is the position at which a stream starts. Fewer tokens than streams are left over at the end."""
        length = (len(self._texts[training]) - 1) // self._streams[training]
        starts, batches, at = np.arange(self._streams[training]) * length, [], 0
        while at < length:
            size = self._window
            if generator:
                mean = size / 2 if generator.random() < HALF_WINDOWS else size
                size = max(min(SHORTEST_WINDOW, size), int(generator.normal(mean, WINDOW_DEVIATION)))
            window = range(at, min(at + size, length))
            # A short window's mean loss would otherwise give each of its tokens more weight.
            batches.append(
                Batch(starts, len(starts) * len(window), window=window, rate_scale=len(window) / self._window)
            )
            at = window.stop
        return batches

    def batches(self, epoch: int) -> list[Batch]:
        return self._batches(True, np.random.default_rng(seed_from(self._seed, epoch)))

    def validation_batches(self) -> list[Batch]:
        return self._batches(False, None)

    def _state(self, training: bool) -> dict[str, Tensor]:
        if training not in self._states:
            fresh = self.network.fresh_state(self._streams[training])
            self._states[training] = {
                f"{layer}.{kind}": half[0] for layer, pair in enumerate(fresh) for kind, half in enumerate(pair)
            }
        return self._states[training]

    def carried(self) -> dict[str, Tensor]:
        return self._state(True)

    def forward(self, batch: Batch, rows: slice) -> tuple[Tensor, Tensor]:
        positions = (
            np.arange(batch.window.start, batch.window.stop + 1)[:, None] + batch.examples[rows]
        )  # (time + 1, rows)
        tokens = torch.from_numpy(self._texts[self.training][positions].astype(np.int64)).to(self.network.bias.device)
        kept = [half[None, rows] for half in self._state(self.training).values()]
        before = [half.clone() if batch.window.start else torch.zeros_like(half) for half in kept]
        outputs, after = self.network(tokens[:-1], list(zip(before[::2], before[1::2], strict=True)))
        for place, half in zip(kept, (half for pair in after for half in pair), strict=True):
            place.copy_(half.detach())
        loss, nats = self.network.loss(outputs, tokens[1:])
        return loss, nats[None]

    def describe(self, folder: Path) -> None:
        _describe(self.network, self._vocabulary, folder)


class LstmOnExamples(ExamplesTrainee):
    """For a corpus of separate examples, each of which begins with a fresh state."""

    network: awd_lstm.AwdLstm

    def __init__(self, model: AwdLstm, corpus: Path, settings: Training) -> None:
        super().__init__(corpus, model.context, settings)
        self._vocabulary = Vocabulary.of(corpus / "tokenizer")
        self.network = new_lstm(model, self._vocabulary.size)

    def loss(self, inputs: Tensor, targets: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.network(inputs.T, self.network.fresh_state(len(inputs)))[0].transpose(0, 1)
        return self.network.loss(outputs[counted][None], targets[counted][None])

    def describe(self, folder: Path) -> None:
        _describe(self.network, self._vocabulary, folder)


def _describe(network: awd_lstm.AwdLstm, vocabulary: Vocabulary, folder: Path) -> None:
    config = {"model_type": "awd-lstm", **asdict(network.config)}
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    vocabulary.save(folder)
