"""What every scorer offers, the surprisal of chosen tokens in bits; and the scorers that need no `transformers`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from models.awd_lstm import AwdLstm, without_tf32
from models.output_layer import describe_rows, log_partition
from models.scoring.prefix_tree import Query, merge, packs

Bits = NDArray[np.float64]


class Scorer(Protocol):
    def surprisal(self, queries: Sequence[Query], marks: Tensor | None = None) -> list[Bits]:
        """For each query, the bits of its wanted tokens.

        With `marks` (vocabulary, sets), a row for each token: its bits, the entropy, each set's and the likeliest's.
        """


def read_out(logits: Tensor, rows: Tensor, targets: Tensor, marks: Tensor | None) -> Tensor:
    """In nats, for each target and the row that predicts it. It overwrites `logits`."""
    chosen = logits[rows, targets].double()
    if marks is None:
        return (log_partition(logits)[rows] - chosen).clamp_(min=0)
    described = describe_rows(logits, marks)[rows]
    described[:, 0] -= chosen
    return described.clamp_(min=0)


def in_packs(
    queries: Sequence[Query],
    groups: Callable[[int], list[list[int]]],
    score: Callable[[list[Query]], Tensor],
    budget: int,
) -> list[Bits]:
    """Score group by group, with smaller groups whenever the GPU's memory runs out."""
    while True:
        try:
            results: dict[int, Bits] = {}
            for group in groups(budget):
                bits = score([queries[index] for index in group]).double().cpu().numpy() / math.log(2)
                bounds = pairwise(accumulate((len(queries[index].wanted) for index in group), initial=0))
                results.update((index, bits[start:end]) for index, (start, end) in zip(group, bounds, strict=True))
            return [results[index] for index in range(len(queries))]
        except torch.OutOfMemoryError:
            if budget <= min(len(query.context) for query in queries):
                raise
        budget //= 2
        torch.cuda.empty_cache()
        print(f"Out of GPU memory; trying packs of {budget} tokens.")


PACK_TOKENS = 32768
STREAM_TOKENS = 2048


def by_length(queries: Sequence[Query], budget: int) -> list[list[int]]:
    """Queries of similar length, at most `budget` tokens a batch with the padding."""
    batches: list[list[int]] = []
    for index in sorted(range(len(queries)), key=lambda index: -queries[index].wanted[-1]):
        if not batches or (len(batches[-1]) + 1) * queries[batches[-1][0]].wanted[-1] > budget:
            batches.append([])
        batches[-1].append(index)
    return batches


def padded(queries: Sequence[Query], device: torch.device) -> tuple[Tensor, Tensor]:
    """The tokens (queries, longest), and the positions, counted through the batch, that predict the wanted ones.

    The padding is on the right, where a causal model cannot see it.
    """
    width = max(query.wanted[-1] for query in queries)
    tokens = torch.tensor([query.context + [0] * (width - query.wanted[-1]) for query in queries], device=device)
    return tokens, torch.tensor([row * width + at - 1 for row, query in enumerate(queries) for at in query.wanted])


class ModuleScorer:
    """For any module that maps tokens (batch, length) to the next tokens' logits (batch, length, vocabulary)."""

    def __init__(self, network: nn.Module, **options: object) -> None:
        self._network, self._options = network.eval(), options
        self._device = next(network.parameters()).device

    def logits(self, tokens: Tensor) -> Tensor:
        output = self._network(tokens.to(self._device), **self._options)
        logits: Tensor = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
        return logits

    @torch.inference_mode()
    @without_tf32()
    def surprisal(self, queries: Sequence[Query], marks: Tensor | None = None) -> list[Bits]:
        return in_packs(queries, partial(by_length, queries), partial(self._score, marks), STREAM_TOKENS)

    def _score(self, marks: Tensor | None, queries: list[Query]) -> Tensor:
        tokens, readers = padded(queries, self._device)
        targets = torch.tensor([query.tokens[at] for query in queries for at in query.wanted], device=self._device)
        return read_out(self.logits(tokens).flatten(0, 1)[readers], torch.arange(len(targets)), targets, marks)


@torch.inference_mode()
def is_causal(logits_of: Callable[[Tensor], Tensor], tolerance: float = 1e-3) -> bool:
    """Whether a prediction ignores later tokens. `transformers` also loads encoders such as BERT as causal models."""
    one, other = (logits_of(torch.tensor([[1, 2, last]]))[0, 0] for last in (1, 2))
    return torch.allclose(one, other, atol=tolerance, rtol=0.02 if one.dtype.itemsize == 2 else 1e-5, equal_nan=True)


class LstmScorer:
    def __init__(self, model: AwdLstm) -> None:
        self.model = model.eval()

    @torch.inference_mode()
    @without_tf32()
    def surprisal(self, queries: Sequence[Query], marks: Tensor | None = None) -> list[Bits]:
        return in_packs(queries, partial(packs, queries), partial(self._score_tree, marks), PACK_TOKENS)

    def _score_tree(self, marks: Tensor | None, queries: list[Query]) -> Tensor:
        """One step for each depth, over all nodes of that depth."""
        tree, device = merge(queries), self.model.bias.device
        outputs = self.model.bias.new_empty(len(tree.tokens), self.model.config.embedding)
        state, above = self.model.fresh_state(1), np.array([-1])
        for nodes in np.split(tree.depths.argsort(kind="stable"), np.bincount(tree.depths).cumsum()[:-1]):
            # In depth-first order, a node's parent is the last node before it on the level above.
            parents = torch.from_numpy(np.searchsorted(above, nodes) - 1).to(device)
            copied = [(hidden[:, parents], cell[:, parents]) for hidden, cell in state]
            values, state = self.model(torch.from_numpy(tree.tokens[nodes])[None].to(device), copied)
            outputs[nodes], above = values[0], nodes
        targets = torch.tensor([query.tokens[at] for query in queries for at in query.wanted], device=device)
        if marks is None:
            return self.model.token_nats(outputs[tree.readers], targets)
        parts = zip(outputs[tree.readers].split(256), targets.split(256), strict=True)
        return torch.cat(
            [read_out(self.model.logits(rows), torch.arange(len(rows)), wanted, marks) for rows, wanted in parts]
        )

    @torch.inference_mode()
    @without_tf32()
    def stream_bits(self, tokens: Sequence[int]) -> float:
        """The summed surprisal of all tokens but the first, with the state carried from beginning to end."""
        stream, state, nats = torch.tensor(tokens, device=self.model.bias.device), self.model.fresh_state(1), 0.0
        for inputs, targets in zip(stream[:-1].split(STREAM_TOKENS), stream[1:].split(STREAM_TOKENS), strict=True):
            outputs, state = self.model(inputs[:, None], state)
            nats += self.model.token_nats(outputs[:, 0], targets).sum().item()
        return nats / math.log(2)
