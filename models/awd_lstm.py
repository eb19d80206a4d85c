"""The AWD-LSTM of Merity et al. (2018), with a split softmax over its tied embeddings."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear

from models.cpu.dropout import dropout
from models.output_layer import cross_entropy, token_nats


@contextmanager
def without_tf32() -> Iterator[None]:
    """By default cuDNN runs a float32 LSTM in TF32, with ten bits of mantissa. The backward pass needs this too."""
    cudnn: Any = torch.backends.cudnn
    before, cudnn.rnn.fp32_precision = cudnn.rnn.fp32_precision, "ieee"
    try:
        yield
    finally:
        cudnn.rnn.fp32_precision = before


State = list[tuple[Tensor, Tensor]]
"""For each layer, its hidden and cell state as (1, streams, width)."""


@dataclass(frozen=True)
class LstmConfig:
    vocabulary: int
    layers: int
    embedding: int
    width: int
    splits: Sequence[int]
    weight_drop: float = 0.0
    input_dropout: float = 0.0
    hidden_dropout: float = 0.0
    output_dropout: float = 0.0
    embedding_dropout: float = 0.0
    activation_penalty: float = 0.0
    change_penalty: float = 0.0


class _Layer(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.width = width
        bound = 1 / math.sqrt(width)
        self.from_input, self.from_state, self.input_bias, self.state_bias = (
            nn.Parameter(torch.empty(4 * width, *shape).uniform_(-bound, bound))
            for shape in ([inputs], [width], [], [])
        )

    def forward(
        self, inputs: Tensor, state: tuple[Tensor, Tensor], weight_drop: float
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """(time, streams, inputs) to (time, streams, width).

        One mask on the recurrent matrix serves the whole window.
        """
        weights = [
            self.from_input,
            dropout(self.from_state, weight_drop, self.training),
            self.input_bias,
            self.state_bias,
        ]
        # Under autocast the recurrence stays in full precision: its errors would add up over hundreds of steps.
        with torch.autocast(inputs.device.type, enabled=False):
            outputs, hidden, cell = torch.lstm(
                inputs.to(self.from_input.dtype), state, weights, True, 1, 0.0, self.training, False, False
            )
        return outputs, (hidden, cell)


class AwdLstm(nn.Module):
    def __init__(self, config: LstmConfig) -> None:
        super().__init__()
        self.config = config
        self.embeddings = nn.Parameter(torch.empty(config.vocabulary, config.embedding).uniform_(-0.1, 0.1))
        self.bias = nn.Parameter(torch.zeros(config.vocabulary))
        widths = [config.embedding, *[config.width] * (config.layers - 1), config.embedding]
        self.widths = widths[1:]
        self.layers = nn.ModuleList(_Layer(inputs, width) for inputs, width in pairwise(widths))
        # Token ids fall with frequency. The first span shares a softmax with one entry for each later span.
        self._bounds = [0, *(split for split in config.splits if split < config.vocabulary), config.vocabulary]
        self.span_vectors = nn.Parameter(torch.zeros(len(self._bounds) - 2, config.embedding))
        self.span_bias = nn.Parameter(torch.zeros(len(self._bounds) - 2))

    @torch.no_grad()
    def start_from_counts(self, counts: Tensor) -> None:
        """Begin as the unigram model. From even odds, the layers would first saturate in order to learn just that."""
        shares = (counts + 1) / (counts + 1).sum()
        self.bias.copy_(shares.log())
        for span, (start, end) in enumerate(pairwise(self._bounds[1:])):
            self.span_bias[span] = shares[start:end].sum().log()

    def compile(self, *_: object, **__: object) -> None:
        """Not this model: the compiler would take many minutes to unroll a recurrence that is one kernel already."""

    def fresh_state(self, streams: int) -> State:
        return [
            (self.bias.new_zeros(1, streams, width), self.bias.new_zeros(1, streams, width)) for width in self.widths
        ]

    def _locked(self, values: Tensor, rate: float) -> Tensor:
        """Dropout with one mask for all time steps."""
        return values * dropout(values.new_ones(1, *values.shape[1:]), rate, self.training)

    def forward(self, tokens: Tensor, state: State) -> tuple[Tensor, State]:
        """(time, streams) to the last layer's outputs (time, streams, embedding), before their dropout."""
        config, values = self.config, embedding(tokens, self.embeddings)
        if self.training and config.embedding_dropout:
            values = values * dropout(values.new_ones(config.vocabulary), config.embedding_dropout, True)[tokens, None]
        after = []
        for number, (layer, before) in enumerate(zip(self.layers, state, strict=True)):
            values = self._locked(values, config.hidden_dropout if number else config.input_dropout)
            values, ended = layer(values, before, config.weight_drop)
            after.append(ended)
        return values, after

    def loss(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Summed over tokens: the loss with its activation penalties, and the nats alone."""
        config, dropped = self.config, self._locked(outputs, self.config.output_dropout)
        pieces = [cross_entropy(*softmax) for _, softmax in self._softmaxes(dropped.flatten(0, 1), targets.flatten())]
        loss, nats = (torch.stack(each).sum() for each in zip(*pieces, strict=True))
        if config.activation_penalty:
            loss = loss + config.activation_penalty * dropped.square().mean() * targets.numel()
        if config.change_penalty and len(outputs) > 1:
            loss = loss + config.change_penalty * outputs.diff(dim=0).square().mean() * targets.numel()
        return loss, nats

    def token_nats(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """(rows, embedding) to each target's surprisal (rows,)."""
        nats = torch.zeros(len(targets), dtype=torch.float64, device=targets.device)
        for rows, softmax in self._softmaxes(outputs, targets):
            nats[rows] += token_nats(*softmax)
        return nats

    def logits(self, outputs: Tensor) -> Tensor:
        """(rows, embedding) to the log probabilities of all tokens (rows, vocabulary)."""
        sizes = [end - start for start, end in pairwise(self._bounds)]
        first, *later = linear(outputs, self.embeddings, self.bias).split(sizes, 1)
        shares = torch.cat([first, linear(outputs, self.span_vectors, self.span_bias)], 1).log_softmax(1)
        within = [each.log_softmax(1) + shares[:, sizes[0] + span, None] for span, each in enumerate(later)]
        return torch.cat([shares[:, : sizes[0]], *within], 1)

    def _softmaxes(
        self, outputs: Tensor, targets: Tensor
    ) -> Iterator[tuple[Tensor, tuple[Tensor, Tensor, Tensor, Tensor]]]:
        """The rows that each softmax concerns, with its inputs, weights, biases and targets."""
        sizes = [end - start for start, end in pairwise(self._bounds)]
        weights, biases = self.embeddings.split(sizes), self.bias.split(sizes)
        spans = torch.bucketize(targets, targets.new_tensor(self._bounds[1:]), right=True)
        first = torch.cat([weights[0], self.span_vectors]), torch.cat([biases[0], self.span_bias])
        everyone = torch.arange(len(targets), device=targets.device)
        yield everyone, (outputs, *first, torch.where(spans == 0, targets, sizes[0] + spans - 1))
        for span in range(1, len(sizes)):
            if len(rows := everyone[spans == span]):
                yield rows, (outputs[rows], weights[span], biases[span], targets[rows] - self._bounds[span])
