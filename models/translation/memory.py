"""When the decoder writes to its memory, and what."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models.translation import MEM, START

FIRST_WORD = MEM + 1
"""No special token is ever chosen for memory: an end there would look like the end of the sentence."""

_GROUP = 64

Seeds = NDArray[np.uint64]


@dataclass(frozen=True)
class MemoryRule:
    size: int = 0
    leading: bool = False
    """The slots stand before the start token, and not among the target tokens."""
    content: Literal["nucleus", "different", "constant", "random"] = "nucleus"
    top_p: float = 0.9
    schedule: tuple[int, int] | None = None
    """In place of the flag: the number of target tokens before the first write, and between writes."""

    @property
    def lead(self) -> int:
        return self.size if self.leading else 0

    def first_token(self) -> int:
        return MEM if self.lead else START

    def writes(self, flagged: Tensor, written: Tensor, emitted: Tensor) -> Tensor:
        """For each row, from what its flag says and how many memory and target tokens it has."""
        if self.leading:
            return written < self.size
        due = flagged if self.schedule is None else emitted >= self.schedule[0] + written * self.schedule[1]
        return due & (written < self.size)

    def sees(self, queries: Tensor, keys: Tensor) -> Tensor:
        """The mask over positions. It is causal; after a leading memory's start, that and the first slot are hidden."""
        causal = keys <= queries
        return causal & ~((queries > self.lead) & ((keys == 0) | (keys == self.lead))) if self.lead else causal

    @property
    def needs_logits(self) -> bool:
        return self.content in ("nucleus", "different")

    def choose(self, logits: Tensor | None, memory: Tensor, seeds: Tensor, vocabulary: int) -> Tensor:
        """The next memory token of each row. `memory` (rows, size) holds the earlier ones, padded with 0."""
        slots = memory.count_nonzero(1)
        if self.content == "constant":
            return torch.full_like(memory[:, 0], MEM)
        if logits is None:
            return (FIRST_WORD + uniform(seeds, slots, 0) * (vocabulary - FIRST_WORD)).to(memory)
        logits[:, :FIRST_WORD] = -torch.inf
        if self.content == "different":
            return logits.scatter_(1, memory, -torch.inf)[:, FIRST_WORD:].argmax(1) + FIRST_WORD
        return sample_nucleus(
            logits.softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32)), self.top_p, seeds, slots
        )


def uniform(seeds: Tensor, slots: Tensor, attempt: int) -> Tensor:
    """Numbers in [0, 1) that depend on a sentence's seed and the slot alone, never on the batch or the device.

    This is SplitMix64, with signed integers standing for the same bits.
    """

    def shifted(values: Tensor, bits: int) -> Tensor:
        return (values >> bits) & ((1 << 64 - bits) - 1)

    mixed = seeds + ((slots << 20) + attempt + 1) * (0x9E3779B97F4A7C15 - (1 << 64))
    for bits, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ shifted(mixed, bits)) * (factor - (1 << 64))
    return shifted(mixed ^ shifted(mixed, 31), 11).double() / (1 << 53)


def sample_nucleus(shares: Tensor, top_p: float, seeds: Tensor, slots: Tensor) -> Tensor:
    """Draw from the likeliest tokens that together reach `top_p`, the one that crosses it included.

    Sorting the vocabulary would cost more than the decoder's step. So draw from all tokens, and accept the draw if the
    likelier ones hold less than `top_p`. If not, the nucleus lies among those likelier ones: draw again from them.
    """
    chosen = torch.empty(len(shares), dtype=torch.long, device=shares.device)
    rows, attempt = torch.arange(len(shares), device=shares.device), 0
    if spare := -shares.shape[1] % _GROUP:
        shares = torch.nn.functional.pad(shares, (0, spare))
    while len(rows):
        drawn = _quantile(shares, (1 - uniform(seeds[rows], slots[rows], attempt)).to(shares)[:, None])
        chosen[rows] = drawn[:, 0]
        shares = torch.gt(shares, shares.gather(1, drawn), out=torch.empty_like(shares)).mul_(shares)
        again = (shares.sum(1) >= top_p).nonzero()[:, 0]
        rows, shares, attempt = rows[again], shares[again], attempt + 1
    return chosen


def _quantile(shares: Tensor, point: Tensor) -> Tensor:
    """The first index at which each row's running sum reaches `point`, in (0, 1], of its total. Both are (rows, 1).

    A running sum is serial, and a plain one is not: so find the group of tokens first, and then the token in it.
    """
    groups = shares.unflatten(1, (-1, _GROUP))
    running = torch.nn.functional.pad(groups.sum(2).cumsum(1), (1, 0))
    point = point * running[:, -1:]
    group = torch.searchsorted(running, point) - 1
    within = groups[torch.arange(len(groups), device=group.device), group[:, 0]].cumsum(1)
    rest = torch.minimum(point - running.gather(1, group), within[:, -1:])  # The two sums may round differently.
    return group * _GROUP + torch.searchsorted(within, rest)
