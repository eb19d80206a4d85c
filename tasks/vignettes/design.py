"""The factors of a design, the model-written text around the lists, and their crossing into vignettes."""

import itertools
import math
import random
import re
from collections.abc import Iterator, Sized
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from orchestrator import File, InputError, Params, suggest
from tasks.analysis.rows import Row
from tasks.data.text import MATERIALS, lines
from tasks.fields import AtLeastOne, Seed
from tasks.vignettes.nouns import POOL_NAMES, Pool

FrameName = Literal["plain", "name", "comma", "shuffled-preface", "shuffled-prompt"]
FillerName = Literal["intact", "scrambled", "incongruent"]

BRIEF_BELOW = 12
"""A `between` of fewer tokens has no filler, and the frame's brief prompt."""


class Frame(Params):
    preface: str
    """What stands before the first list."""
    prompt: str
    """What stands between the filler and the second list."""
    brief_prompt: str | None = None
    """The whole of `between` at lengths below 12. By default, the prompt."""


class Filler(Params):
    text: str | None = None
    """A story. Each length takes as many of its sentences as come nearest."""
    path: File | None = None
    """The story as a text file, in place of `text`."""
    scramble: bool = False
    """Shuffle the words within the sentences, and the sentences."""


PLAIN = Frame(**dict(zip(Frame.model_fields, lines(MATERIALS / "frame.txt"), strict=True)))


def shuffled(items: list[str], generator: random.Random) -> list[str]:
    """Another order, unless there is none."""
    result = list(items)
    while result == items and len(set(items)) > 1:
        generator.shuffle(result)
    return result


def _scramble(sentence: str, generator: random.Random) -> str:
    """The closing punctuation keeps its place."""
    body = sentence.rstrip(".:!?")
    return " ".join(shuffled(body.split(), generator)) + sentence[len(body) :]


def frame_of(frame: FrameName | Frame, seed: int) -> Frame:
    if isinstance(frame, Frame):
        return frame
    generator, parts = random.Random(f"{seed} {frame}"), dict(PLAIN)
    match frame:
        case "name":
            parts |= {
                "prompt": "Back at his desk, Peter read through the same list once more:",
                "brief_prompt": "Peter repeated them:",
            }
        case "comma":
            parts = {name: text.replace(":", ",") for name, text in parts.items()}
        case "shuffled-preface":
            parts["preface"] = _scramble(PLAIN.preface, generator)
        case "shuffled-prompt":
            parts |= {name: _scramble(parts[name], generator) for name in ("prompt", "brief_prompt")}
    return Frame(**parts)


def _rough_tokens(text: str) -> int:
    """Words, Chinese and Japanese characters, and punctuation marks.

    Vignettes are built before any tokenizer is known; scoring records the real count.
    """
    return len(re.findall(r"[\u3040-\u30ff\u4e00-\u9fff]|\w+|[^\w\s]", text))


def _sentences(filler: FillerName | Filler) -> list[str]:
    if not isinstance(filler, Filler):
        text = " ".join(lines(MATERIALS / ("other-story.txt" if filler == "incongruent" else "story.txt")))
    else:
        text = " ".join(lines(filler.path.path)) if filler.path else filler.text or ""
    return [sentence for sentence in re.split(r"(?<=[.!?]) |(?<=[。！？]) ?", " ".join(text.split())) if sentence]


def between(label: str, filler: FillerName | Filler, frame: Frame, length: int, seed: int) -> str:
    """A filler and then the prompt, about `length` tokens in all. A longer story goes on from a shorter one."""
    if length < BRIEF_BELOW:
        return frame.brief_prompt or frame.prompt
    sentences = _sentences(filler)
    totals = list(accumulate(map(_rough_tokens, sentences), initial=_rough_tokens(frame.prompt)))
    count = min(range(len(totals)), key=lambda count: abs(totals[count] - length))
    if totals[-1] < 0.75 * length or totals[count] < 0.6 * length:
        raise InputError(
            f"whole sentences of the filler '{label}' give about {totals[count]} tokens, not {length}; "
            "use a longer text, shorter sentences or another length.",
            field="lengths",
        )
    chosen = sentences[:count]
    if filler == "scrambled" or (isinstance(filler, Filler) and filler.scramble):
        generator = random.Random(f"{seed} scrambled")
        chosen = shuffled([_scramble(sentence, generator) for sentence in chosen], generator)
    return " ".join([*chosen, frame.prompt])


def _labelled(names: tuple[str, ...], *, files: bool = False) -> BeforeValidator:
    """Levels come as one name, a list of names, or `{label: level}`. The key must not depend on which."""

    def check(level: Any) -> Any:
        if not isinstance(level, str | Path) or level in names:
            return level
        if files and (File.is_there(level) or set(str(level)) & set("./")):
            return File.of(level)
        raise InputError(f"'{level}' is not built in{' or a file' * files}; {suggest(level, names)}")

    def to_mapping(given: Any) -> Any:
        if isinstance(given, dict):
            return {label: check(level) for label, level in given.items()}
        listed = given if isinstance(given, list) else [given]
        if files and listed and all(isinstance(level, list) for level in listed):
            listed = [listed]
        # A file's name cannot be its label, since results must not depend on paths.
        labels = [level if level in names else "own" for level in listed]
        checked = [check(level) for level in listed]
        if labels.count("own") > 1:
            raise InputError("several levels of your own need labels; write {label: …, label: …}.")
        return dict(zip(labels, checked, strict=True))

    return BeforeValidator(to_mapping, json_schema_input_type=str | list[Any] | dict[str, Any])


class Design(Params):
    """One full crossing of factors."""

    nouns: Annotated[dict[str, Pool], Field(min_length=1), _labelled(POOL_NAMES, files=True)] = {
        "arbitrary": "arbitrary"
    }
    """Pools: arbitrary, semantic, paper-arbitrary, paper-semantic, a file, {path, where}, or a list of sets."""
    column: str | None = None
    """In a table of nouns, the column that holds them, if it is not called noun or word."""
    set_sizes: AtLeastOne[Annotated[int, Field(ge=2)]] = [10]
    """Nouns in a list."""
    conditions: AtLeastOne[Literal["repeat", "permute", "novel"]] = ["repeat", "permute", "novel"]
    """How the second list relates to the first."""
    lengths: AtLeastOne[PositiveInt] = [26]
    """Rough numbers of tokens between the lists. The paper has 4, 26, 47, 99, 194 and 435."""
    fillers: Annotated[dict[str, FillerName | Filler], Field(min_length=1), _labelled(get_args(FillerName))] = {
        "intact": "intact"
    }
    """intact, scrambled, incongruent, or your own."""
    frames: Annotated[dict[str, FrameName | Frame], Field(min_length=1), _labelled(get_args(FrameName))] = {
        "plain": "plain"
    }
    """plain, name, comma, shuffled-preface, shuffled-prompt, or your own."""
    sets: PositiveInt | None = None
    """Use only this many of each pool's sets."""
    rotations: PositiveInt | None = None
    """Use only this many of each set's rotations, evenly spaced."""
    max_adjacent_pairs: NonNegativeInt | None = None
    """For `permute`: at most so many nouns may follow the one that they followed in the first list."""
    seed: Seed = 0
    """Decides the permutations, the novel lists and all scrambling."""

    @model_validator(mode="after")
    def _one_source_per_filler(self) -> Self:
        for label, filler in self.fillers.items():
            if isinstance(filler, Filler) and (filler.text is None) == (filler.path is None):
                raise InputError("give either `text` or `path`.", field=f"fillers.{label}")
        return self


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
    wordings, texts = [], dict[tuple[str, str], tuple[int, str]]()
    for length, filler, frame in itertools.product(
        design.lengths, in_order(design.fillers, get_args(FillerName)), in_order(design.frames, get_args(FrameName))
    ):
        words = frame_of(design.frames[frame], design.seed)
        text = between(filler, design.fillers[filler], words, length, design.seed)
        wordings.append(({"length": length, "filler": filler, "frame": frame}, words.preface, text))
        if length >= BRIEF_BELOW and (same := texts.setdefault((frame, text), (length, filler))) != (length, filler):
            raise InputError(
                f"the filler '{filler}' at length {length} is the same text as '{same[1]}' at {same[0]}, since only "
                "whole sentences are taken; use longer lengths, or lengths further apart.",
                field="lengths",
            )
    used = [_rotations(nouns, design.rotations) for nouns in sets[: design.sets]]
    is_subset = sum(map(len, used)) < sum(map(len, sets))
    for size, (number, rotations) in itertools.product(design.set_sizes, enumerate(used)):
        for turn, rotation in enumerate(rotations):
            first = _rotated(sets[number], rotation)[:size]
            for condition in design.conditions:
                generator = random.Random(f"{design.seed} {number} {rotation} {condition}")
                if condition == "novel":
                    other = _partners(len(used), f"{design.seed} {turn}")[number] if is_subset else number
                    balanced = _rotated(sets[other], used[other][turn % len(used[other])])[:size]
                    second = balanced if _are_disjoint(first, balanced) else _novel(first, sets, number, generator)
                else:
                    second = first if condition == "repeat" else _permuted(first, design.max_adjacent_pairs, generator)
                if second is None:
                    lack = "another set that shares no noun with it" if condition == "novel" else "two different nouns"
                    lack += " and an order with so few adjacent pairs" * (condition == "permute" and len({*first}) > 1)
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
                        "adjacent_pairs": adjacent_pairs(first, second),
                        "preface": preface,
                        "first": ", ".join(first),
                        "between": text,
                        "second": ", ".join(second),
                    }


def _rotated(nouns: list[str], rotation: int) -> list[str]:
    return nouns[len(nouns) - rotation :] + nouns[: len(nouns) - rotation]


def _rotations(nouns: list[str], most: int | None) -> list[int]:
    count = min(most or len(nouns), len(nouns))
    return [step * len(nouns) // count for step in range(count)]


def adjacent_pairs(first: list[str], second: list[str]) -> int:
    """How many nouns of the second list follow the one that they followed in the first."""
    return len(set(itertools.pairwise(first)) & set(itertools.pairwise(second)))


def _permuted(first: list[str], most_pairs: int | None, generator: random.Random) -> list[str] | None:
    orders = (shuffled(first, generator) for _ in range(1000 if len(set(first)) > 1 else 0))
    return next((order for order in orders if most_pairs is None or adjacent_pairs(first, order) <= most_pairs), None)


@lru_cache(maxsize=64)
def _partners(count: int, seed: str) -> dict[int, int]:
    """In a part of a design, sets swap lists, so that the novel lists are the first lists over again.

    Drawn from the whole pool, they could be easier or harder than the few first lists, which would look like memory.
    """
    order = random.Random(seed).sample(range(count), count)
    rings = [order[at : at + 2] for at in range(0, count - count % 2 * 3, 2)] + [order[-3:]] * (count % 2)
    return {one: other for ring in rings for one, other in zip(ring, [*ring[1:], ring[0]], strict=True)}


def _are_disjoint(one: list[str], other: list[str]) -> bool:
    return not {noun.casefold() for noun in one} & {noun.casefold() for noun in other}


def _novel(first: list[str], sets: list[list[str]], own: int, generator: random.Random) -> list[str] | None:
    start, turn = generator.randrange(max(1, len(sets) - 1)), generator.randrange(1 << 30)
    for step in range(len(sets) - 1):
        other = sets[(own + 1 + (start + step) % (len(sets) - 1)) % len(sets)]
        for rotation in range(len(other)):
            if _are_disjoint(first, candidate := _rotated(other, (turn + rotation) % len(other))[: len(first)]):
                return candidate
    return None


def count_crossed(design: Design, sets: list[list[str]]) -> int:
    """How many vignettes `cross` gives."""
    factors: tuple[Sized, ...] = (design.set_sizes, design.conditions, design.lengths, design.fillers, design.frames)
    lists = sum(min(design.rotations or len(nouns), len(nouns)) for nouns in sets[: design.sets])
    return lists * math.prod(map(len, factors))
