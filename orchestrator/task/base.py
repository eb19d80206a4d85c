"""The base classes of tasks and of their parameters."""

from __future__ import annotations

import sys
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, get_args

from pydantic import BaseModel, ConfigDict, model_validator

from orchestrator.task.files import File, FileOrFolder, Text

if TYPE_CHECKING:
    import pyarrow as pa

    from orchestrator.task.context import Context


class Unkeyed:
    """Marks a parameter that cannot change the result, and so stays out of the key: `Annotated[int, Unkeyed]`."""


class Derived:
    """Marks a parameter that has no default of its own, but that a validator fills in from the others."""


@dataclass(frozen=True)
class Formerly:
    """Marks a default that was another in release 0.2. Keys leave that one out, so that its jobs keep their keys."""

    value: Any


def types_in(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in get_args(annotation):
        yield from types_in(argument)


@cache
def _default_files(model: type[BaseModel]) -> dict[str, Any]:
    """The defaults of the fields that take files. A relative path starts at the folder of the class's own file."""
    base = Path(getattr(sys.modules.get(model.__module__), "__file__", None) or "file").absolute().parent

    def located(default: Any) -> Any:
        if isinstance(default, list | tuple):
            return type(default)(map(located, default))
        if isinstance(default, dict):
            return {name: located(item) for name, item in default.items()}
        default = default.path if isinstance(default, File) else default
        return Text.at(str(default), base) if isinstance(default, str | Path) else default

    return {
        name: located(default)
        for name, field in model.model_fields.items()
        if {File, FileOrFolder} & {each for each in types_in(field.annotation) if isinstance(each, type)}
        and not (field.is_required() or field.default_factory_takes_validated_data)
        and (default := field.get_default(call_default_factory=True))
    }


class Params(BaseModel):
    """Strict, frozen parameters. A field's docstring documents it; `null` means its default."""

    model_config = ConfigDict(
        strict=True,
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None or name not in cls.model_fields}
        return _default_files(cls) | given

    def inapplicable(self) -> Collection[str]:
        """The fields that have no effect, given the others. MLflow does not list them."""
        return ()


@dataclass(frozen=True)
class TaskInfo:
    """What a task class declares about itself."""

    name: str
    version: int | None
    tables: tuple[str, ...]
    holds_model: bool


class BaseTask(Params):
    """What the three kinds of task share. An instance is one job's validated parameters."""

    __task__: ClassVar[TaskInfo]
    __holds_model__: ClassVar[bool] = True

    def __init_subclass__(
        cls,
        *,
        name: str | None = None,
        version: int | None = None,
        tables: Sequence[str] = (),
        holds_model: bool | None = None,
        **rest: Any,
    ) -> None:
        """Declare a task.

        Args:
            name: what plans call it. A class without one is only a base for others.
            version: raised by hand when results change. Left out, the code of the task's file stands in for it.
            tables: the tables that it saves; `results` shows the first.
            holds_model: whether it takes a GPU by default. Sharded and training tasks do, plain ones do not.
        """
        super().__init_subclass__(**rest)
        if name is not None:
            holds_model = cls.__holds_model__ if holds_model is None else holds_model
            cls.__task__ = TaskInfo(name, version, tuple(tables), holds_model)

    def check(self) -> None:
        """Raise `InputError` for what would fail later. Called before any job starts, if this one is to run.

        The files of an input can be read only if it `is_done`.
        """

    def candidates(self) -> Sequence[Any]:
        """For a task that chooses: the `Input`s, one of which it names to `context.choose`."""
        return ()

    def node_checks(self) -> list[Callable[[], None]]:
        """Functions that raise `InputError` where a machine lacks what the job needs. Each node calls them first."""
        return []

    def former_defaults(self) -> dict[str, Any]:
        """By dotted name, the parameters that the plan leaves out and to which release 0.2 gave other values.

        A step that was run then keeps those values, and so its work.
        """
        return {}

    def flaw_in(self, result: Path) -> str | None:
        """What is wrong with this job's result if a release before 0.3 made it. A flawed result is redone."""
        return None

    def fetch(self) -> None:
        """Download all that the job will need, into the usual caches."""


class Task(BaseTask):
    """A task that runs once, in one process."""

    __holds_model__: ClassVar[bool] = False

    @abstractmethod
    def run(self, context: Context) -> None:
        """Do the work, and save the result in `context.folder`."""


class TrainingTask(BaseTask):
    """A task that runs on every worker of a torch process group, and resumes from its latest checkpoint."""

    @abstractmethod
    def run(self, context: Context) -> None:
        """Train, going on from `context.checkpoint` if there is one. Rank 0 saves."""

    def history_so_far(self, logged: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """What `results` shows of an unfinished job, given a row of metrics for each step."""
        return logged

    def served_model(self) -> tuple[str, str] | None:
        """For MLflow: the module whose `_load_pyfunc` loads the model, and the result's folder that it takes."""
        return None


class ShardedTask(BaseTask):
    """A task whose work is cut into shards, which run on actors that keep the model loaded."""

    @abstractmethod
    def shards(self) -> Sequence[Any]:
        """Cut the work into small JSON values. The cut must depend on the parameters and inputs alone."""

    def model_key(self) -> Any:
        """The parameters that decide what `load` returns. Jobs that agree on them share a loaded model."""
        return self

    def load(self, context: Context) -> Any:
        """Load what the shards need, on `context.device`."""

    @abstractmethod
    def run_shard(self, model: Any, shard: Any, context: Context) -> Mapping[str, Any]:
        """Return one shard's rows by table name, each as an Arrow table, a dict of columns or a list of rows."""

    def finish(self, tables: Mapping[str, pa.Table], context: Context) -> None:
        """Save the result, given the rows of all shards in order."""
        for name, table in tables.items():
            context.save(name, table)
