"""Crosses a design's factors into vignettes, for one pool of nouns."""

import itertools
import math
import random
from collections.abc import Iterator, Sized
from typing import Any, get_args

from orchestrator import InputError
from tasks.rows import Row
from tasks.vignettes.design import Design
from tasks.vignettes.wording import FillerName, FrameName, between, frame_of, shuffled


def in_order(levels: dict[str, Any], usual: tuple[str, ...]) -> list[str]:
    """Reordering a mapping keeps the key, so it has to keep the result too."""
    return sorted(levels, key=lambda label: (usual.index(label) if label in usual else len(usual), label))


def cross(design: Design, pool: str, sets: list[list[str]]) -> Iterator[Row]:
    if (smallest := min(map(len, sets), default=0)) < max(design.set_sizes):
        raise InputError(
            f"the pool '{pool}' has a set of only {smallest} nouns, fewer than the set size {max(design.set_sizes)}; "
            "add nouns or lower `set_sizes`.",
            field="nouns",
        )
    if len(sets) == 1 and "novel" in design.conditions:
        count, size = len(sets[0]), max(design.set_sizes)
        raise InputError(
            f"{count} nouns make only one set of {size}, and the condition novel needs another set; "
            f"give {2 * size} nouns, or set sizes of at most {count // 2}.",
            field="nouns",
        )
    wordings = []
    for length, filler, frame in itertools.product(
        design.lengths, in_order(design.fillers, get_args(FillerName)), in_order(design.frames, get_args(FrameName))
    ):
        words = frame_of(design.frames[frame], design.seed)
        text = between(filler, design.fillers[filler], words, length, design.seed)
        wordings.append(({"length": length, "filler": filler, "frame": frame}, words.preface, text))
    for size, (number, nouns) in itertools.product(design.set_sizes, enumerate(sets[: design.sets])):
        count = min(design.rotations or len(nouns), len(nouns))
        for rotation in (step * len(nouns) // count for step in range(count)):
            first = _rotated(nouns, rotation)[:size]
            for condition in design.conditions:
                second = _second(
                    condition, first, sets, number, random.Random(f"{design.seed} {number} {rotation} {condition}")
                )
                if second is None:
                    lack = "another set that shares no noun with it" if condition == "novel" else "two different nouns"
                    raise InputError(
                        f"the condition {condition} needs {lack}, which the list '{', '.join(first)}' of the pool "
                        f"'{pool}' lacks; add nouns or drop the condition.",
                        field="nouns",
                    )
                for levels, preface, text in wordings:
                    yield {
                        "nouns": pool,
                        "set_size": size,
                        **levels,
                        "condition": condition,
                        "noun_set": number,
                        "rotation": rotation,
                        "preface": preface,
                        "first": ", ".join(first),
                        "between": text,
                        "second": ", ".join(second),
                    }


def _rotated(nouns: list[str], rotation: int) -> list[str]:
    return nouns[len(nouns) - rotation :] + nouns[: len(nouns) - rotation]


def _second(
    condition: str, first: list[str], sets: list[list[str]], own: int, generator: random.Random
) -> list[str] | None:
    if condition == "repeat":
        return first
    if condition == "permute":
        return shuffled(first, generator) if len(set(first)) > 1 else None
    taken = {noun.casefold() for noun in first}
    start, turn = generator.randrange(max(1, len(sets) - 1)), generator.randrange(1 << 30)
    for step in range(len(sets) - 1):
        other = sets[(own + 1 + (start + step) % (len(sets) - 1)) % len(sets)]
        for rotation in range(len(other)):
            candidate = _rotated(other, (turn + rotation) % len(other))[: len(first)]
            if not taken & {noun.casefold() for noun in candidate}:
                return candidate
    return None


def count_crossed(design: Design, sets: list[list[str]]) -> int:
    """How many vignettes `cross` gives."""
    factors: tuple[Sized, ...] = (design.set_sizes, design.conditions, design.lengths, design.fillers, design.frames)
    lists = sum(min(design.rotations or len(nouns), len(nouns)) for nouns in sets[: design.sets])
    return lists * math.prod(map(len, factors))
