"""Merges token sequences that start alike, so that what they share is computed once."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


@dataclass(frozen=True)
class Query:
    tokens: list[int]
    wanted: list[int]
    """The positions, ascending and from 1, of the tokens whose surprisal is asked for."""

    @property
    def context(self) -> list[int]:
        """The tokens that the model has to read."""
        return self.tokens[: self.wanted[-1]]


def shared_length(one: Sequence[int], other: Sequence[int]) -> int:
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))


def cut(lengths: Sequence[int], shared: Sequence[int], budget: int) -> list[range]:
    """Cut sorted sequences into runs whose trees have about `budget` nodes, where the least sharing is lost.

    `shared[i]` is the length of the prefix that sequence i has in common with the one before.
    """
    runs, start = [], 0
    while start < len(lengths):
        nodes, end, best = lengths[start], start + 1, start + 1
        while end < len(lengths) and nodes + lengths[end] - shared[end] <= budget:
            nodes += lengths[end] - shared[end]
            end += 1
            if nodes <= budget // 2 or end == len(lengths) or shared[end] <= shared[best]:
                best = end
        runs.append(range(start, best))
        start = best
    return runs


def packs(queries: Sequence[Query], budget: int) -> list[list[int]]:
    """Group the queries' indices into trees of about `budget` nodes."""
    contexts = [query.context for query in queries]
    order = sorted(range(len(queries)), key=contexts.__getitem__)
    shared = [shared_length(contexts[index], contexts[order[at - 1]]) if at else 0 for at, index in enumerate(order)]
    return [order[run.start : run.stop] for run in cut([len(contexts[index]) for index in order], shared, budget)]


@dataclass(frozen=True)
class Tree:
    """Nodes in depth-first order, so that node j is an ancestor of node i, or i itself, when j <= i < ends[j]."""

    tokens: Ints
    depths: Ints
    ends: Ints
    readers: Ints
    """For every wanted token of every query in turn, the node that predicts it."""


def merge(queries: Sequence[Query]) -> Tree:
    """Queries must be sorted by their contexts."""
    tokens: list[int] = []
    depths: list[int] = []
    ends: dict[int, int] = {}
    readers: list[int] = []
    path: list[int] = []
    previous: list[int] = []
    for query in queries:
        context = query.context
        shared = shared_length(previous, context)
        ends.update(dict.fromkeys(path[shared:], len(tokens)))
        path[shared:] = range(len(tokens), len(tokens) + len(context) - shared)
        tokens += context[shared:]
        depths += range(shared, len(context))
        readers += (path[position - 1] for position in query.wanted)
        previous = context
    ends.update(dict.fromkeys(path, len(tokens)))
    return Tree(
        np.array(tokens), np.array(depths), np.array([ends[node] for node in range(len(tokens))]), np.array(readers)
    )
