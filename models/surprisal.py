"""What every scorer offers: the surprisal of chosen tokens, in bits."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models.prefix_tree import Query

Bits = NDArray[np.float64]


class Scorer(Protocol):
    def surprisal(self, queries: Sequence[Query]) -> list[Bits]:
        """For each query, the bits of its wanted tokens."""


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
