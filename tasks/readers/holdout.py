"""Holds validation and test data out of one training file."""

import hashlib
from collections.abc import Callable, Iterable
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from orchestrator import InputError

Amount = PositiveInt | Annotated[float, Field(gt=0, lt=1)]
"""A count, or a share."""


def is_amount(given: Any) -> bool:
    return isinstance(given, int | float)


def hold_out(texts: Iterable[str], valid: Any, test: Any, seed: int) -> Callable[[str], str]:
    """The function that gives a text's split. Texts are ranked by a seeded hash, so equal ones stay together."""
    import numpy as np

    def rank(text: str) -> int:
        normal = f"{seed} {' '.join(text.casefold().split())}"
        return int.from_bytes(hashlib.blake2b(normal.encode(), digest_size=7).digest())

    ranks, taken, bounds = np.sort(np.fromiter(map(rank, texts), np.int64)), 0, {}
    for split, amount in {"test": test, "valid": valid}.items():
        if is_amount(amount):
            taken += amount if isinstance(amount, int) else max(1, round(amount * len(ranks)))
            if taken >= len(ranks) or ranks[taken - 1] == ranks[-1]:
                raise InputError(
                    f"holding this out of {len(ranks):,} would leave nothing to train on; lower it.", field=split
                )
            bounds[split] = int(ranks[taken - 1])
            taken = int(ranks.searchsorted(bounds[split], "right"))

    def split_of(text: str) -> str:
        own = rank(text)
        return next((split for split, bound in bounds.items() if own <= bound), "train")

    return split_of
