"""Surprisal under a model with a memory across segments, for texts of any length."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from models.pretrained import logits_from
from models.scoring.prefix_tree import Query
from models.scoring.scorers import Bits, by_length, in_packs, padded, read_out
from models.segment_memory import SegmentRule, segments

PACK_TOKENS = 16384
ROWS_AT_ONCE = 1024


class SegmentScorer:
    def __init__(self, model: Any, rule: SegmentRule) -> None:
        self._model, self.rule = model.eval(), rule
        self._control: str | None = None

    @contextmanager
    def controlled(self, control: str) -> Iterator[None]:
        self._control = control
        try:
            yield
        finally:
            self._control = None

    def _segments(self, everyone: Sequence[Query], pack: list[Query]) -> Iterator[tuple[Tensor, Tensor | None]]:
        tokens = padded(pack, self._model.device)[0]
        if self._control == "swapped":
            tokens = torch.cat([tokens, tokens.new_tensor(_others(everyone, pack, tokens.shape[1]))])
        return segments(self._model, self.rule, tokens, control=self._control)

    @torch.inference_mode()
    def surprisal(self, queries: Sequence[Query], marks: Tensor | None = None) -> list[Bits]:
        return in_packs(queries, partial(by_length, queries), partial(self._score, queries, marks), PACK_TOKENS)

    def _score(self, everyone: Sequence[Query], marks: Tensor | None, pack: list[Query]) -> Tensor:
        outputs = torch.cat([each for each, _ in self._segments(everyone, pack)], 1).flatten(0, 1)
        targets = torch.tensor([query.tokens[at] for query in pack for at in query.wanted], device=outputs.device)
        parts = zip(padded(pack, outputs.device)[1].split(ROWS_AT_ONCE), targets.split(ROWS_AT_ONCE), strict=True)
        return torch.cat(
            [
                read_out(logits_from(self._model, outputs[rows]), torch.arange(len(rows)), wanted, marks)
                for rows, wanted in parts
            ]
        )

    def stream_bits(self, tokens: Sequence[int]) -> float:
        return float(self.surprisal([Query(list(tokens), list(range(1, len(tokens))))])[0].sum())

    @torch.inference_mode()
    def memories(self, queries: Sequence[Query]) -> list[list[list[int]]]:
        """For each wanted token of each query: the tokens that were in memory as it was predicted."""
        found: dict[int, list[list[int]]] = {}
        for group in by_length(queries, PACK_TOKENS):
            read = [
                each if each is None else each.tolist()
                for _, each in self._segments(queries, [queries[n] for n in group])
            ]
            for row, index in enumerate(group):
                held = (read[(at - 1) // self.rule.segment] for at in queries[index].wanted)
                found[index] = [each[row] if each else [] for each in held]
        return [found[index] for index in range(len(queries))]


def _others(everyone: Sequence[Query], pack: list[Query], length: int) -> list[list[int]]:
    """For each text an unlike one, halfway round in sorted order; or for a text by itself, its own other half."""
    texts = sorted({tuple(query.tokens) for query in everyone})
    places, others = {text: number for number, text in enumerate(texts)}, []
    for query in pack:
        start, *other = texts[(places[tuple(query.tokens)] + len(texts) // 2) % len(texts)]
        turn = len(other) // 2 * (len(texts) == 1)
        others.append([start, *(other[(turn + at) % len(other)] for at in range(length - 1))])
    return others
