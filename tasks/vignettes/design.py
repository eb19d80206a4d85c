"""The factors of a design, and how a plan names their levels."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from orchestrator import File, InputError, Params, locate, suggest
from tasks.fields import AtLeastOne, Seed
from tasks.vignettes.nouns import POOL_NAMES, Pool
from tasks.vignettes.wording import Filler, FillerName, Frame, FrameName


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
    seed: Seed = 0
    """Decides the permutations, the novel lists and all scrambling."""

    @model_validator(mode="after")
    def _one_source_per_filler(self) -> Self:
        for label, filler in self.fillers.items():
            if isinstance(filler, Filler) and (filler.text is None) == (filler.path is None):
                raise InputError("give either `text` or `path`.", field=f"fillers.{label}")
        return self
