"""The machine on which a plan was written, for a launch that was submitted to another."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Origin:
    folder: Path = field(default_factory=Path.cwd)
    home: Path = field(default_factory=Path.home)
    copies: Mapping[Path, Path] = field(default_factory=dict)
    """Where the files that travelled with the launch are now, by their paths at the origin."""
    submitting: bool = False
    """An absolute path that does not exist here may well exist on the cluster."""


_origin: ContextVar[Origin | None] = ContextVar("origin", default=None)


def origin() -> Origin:
    return _origin.get() or Origin()


@contextmanager
def coming_from(place: Origin) -> Iterator[None]:
    token = _origin.set(place)
    try:
        yield
    finally:
        _origin.reset(token)
