"""`vignettes.build`: crosses the paper's factors into a table of vignettes."""

import itertools
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from orchestrator import Context, File, InputError, Params, Task, fingerprint, locate, suggest
from tasks.fields import AtLeastOne, Seed
from tasks.rows import Row
from tasks.vignettes.nouns import PAPER_LISTS, POOL_NAMES, Pool, read_pool
from tasks.vignettes.wording import Filler, FillerName, Frame, FrameName, between, frame_of, shuffled

MOST_VIGNETTES = 2_000_000


def _labelled(names: tuple[str, ...], *, files: bool = False) -> BeforeValidator:
    """Levels come as one name, a list of names, or `{label: level}`. The key must not depend on which."""

    def check(level: Any) -> Any:
        if not isinstance(level, str | Path) or level in names:
            return level
        if files and (locate(level).exists() or set(str(level)) & set("./")):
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
    """Pools: arbitrary, semantic, paper-arbitrary, paper-semantic, a file, or a list of sets."""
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
    seed: Seed = 0
    """Decides the permutations, the novel lists and all scrambling."""

    @model_validator(mode="after")
    def _one_source_per_filler(self) -> Self:
        for label, filler in self.fillers.items():
            if isinstance(filler, Filler) and (filler.text is None) == (filler.path is None):
                raise InputError("give either `text` or `path`.", field=f"fillers.{label}")
        return self


def _in_order(levels: dict[str, Any], usual: tuple[str, ...]) -> list[str]:
    """Reordering a mapping keeps the key, so it has to keep the result too."""
    return sorted(levels, key=lambda label: (usual.index(label) if label in usual else len(usual), label))


class Build(Design, Task, name="vignettes.build", version=1, tables=["vignettes"]):
    """Build vignettes: a list of nouns, some text, and a second list."""

    designs: list[Design] = []
    """Several crossings, united without duplicates. What one leaves out, it takes from the parameters above."""

    @model_validator(mode="before")
    @classmethod
    def _share_with_designs(cls, given: Any) -> Any:
        if not (isinstance(given, dict) and isinstance(given.get("designs"), list)):
            return given
        shared = {name: value for name, value in given.items() if name in Design.model_fields}
        designs = [
            shared | {k: v for k, v in each.items() if v is not None} if isinstance(each, dict) else each
            for each in given["designs"]
        ]
        return given | {"designs": designs}

    @model_validator(mode="after")
    def _one_meaning_per_label(self) -> Self:
        for factor in ("nouns", "fillers", "frames"):
            meanings: dict[str, Any] = {}
            for number, design in enumerate(self.designs):
                for label, level in getattr(design, factor).items():
                    if meanings.setdefault(label, fingerprint(level)) != fingerprint(level):
                        raise InputError(
                            f"'{label}' means something else in an earlier design; give it another label.",
                            field=f"designs.{number}.{factor}",
                        )
        return self

    def _downloads(self) -> set[str]:
        pools = (pool for design in self.designs or [self] for pool in design.nouns.values())
        return {pool for pool in pools if isinstance(pool, str) and pool in PAPER_LISTS}

    def fetch(self) -> None:
        for pool in self._downloads():
            PAPER_LISTS[pool].fetch()

    def check(self) -> None:
        if not self._downloads():
            self.vignettes()

    def run(self, context: Context) -> None:
        rows = self.vignettes()
        for label, sets in self._pools().items():
            if any(isinstance(design.nouns.get(label), File) for design in self.designs or [self]):
                context.note(
                    f"'{label}' has {sum(map(len, sets))} nouns in {len(sets)} sets; the first is {', '.join(sets[0])}."
                )
        context.save("vignettes", rows)
        context.log({"vignettes": len(rows)})

    def _pools(self) -> dict[str, list[list[str]]]:
        designs: list[Design] = self.designs or [self]
        return {
            label: read_pool(pool, max(size for each in designs if label in each.nouns for size in each.set_sizes))
            for label, pool in {label: pool for design in designs for label, pool in design.nouns.items()}.items()
        }

    def vignettes(self) -> list[Row]:
        designs: list[Design] = self.designs or [self]
        pools = self._pools()
        distinct: dict[tuple[Any, ...], Row] = {}
        for design in designs:
            for label in _in_order(design.nouns, POOL_NAMES):
                for row in _cross(design, label, pools[label]):
                    distinct.setdefault(tuple(row.values()), row)
                    if len(distinct) > MOST_VIGNETTES:
                        raise InputError(f"over {MOST_VIGNETTES:,} vignettes; cross fewer factors, with `designs`.")
        return [{"item": item, **row} for item, row in enumerate(distinct.values())]


def _cross(design: Design, pool: str, sets: list[list[str]]) -> Iterator[Row]:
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
        design.lengths, _in_order(design.fillers, get_args(FillerName)), _in_order(design.frames, get_args(FrameName))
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
    taken, start, turn = (
        {noun.casefold() for noun in first},
        generator.randrange(max(1, len(sets) - 1)),
        generator.randrange(1 << 30),
    )
    for step in range(len(sets) - 1):
        other = sets[(own + 1 + (start + step) % (len(sets) - 1)) % len(sets)]
        for rotation in range(len(other)):
            candidate = _rotated(other, (turn + rotation) % len(other))[: len(first)]
            if not taken & {noun.casefold() for noun in candidate}:
                return candidate
    return None
