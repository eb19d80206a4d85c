"""Users' files as parameters: found relative to the plan, identified by their content, watched while a job runs."""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic_core import core_schema

from orchestrator.errors import InputError, JobError, did_you_mean

_memo: ContextVar[dict[str, str] | None] = ContextVar("memo", default=None)


@contextmanager
def remembering(memo: dict[str, str]) -> Iterator[None]:
    """Make `remember` read from and add to `memo` during the block."""
    token = _memo.set(memo)
    try:
        yield
    finally:
        _memo.reset(token)


def remember(question: str, look_up: Callable[[], str]) -> str:
    """For validators: the answer that this workspace got the first time, so that keys do not drift."""
    memo = _memo.get()
    if memo is None:
        return look_up()
    if question not in memo:
        memo[question] = look_up()
    return memo[question]


@dataclass(frozen=True)
class Origin:
    folder: Path = field(default_factory=Path.cwd)
    home: Path = field(default_factory=Path.home)
    copies: Mapping[Path, Path] = field(default_factory=dict)
    """Where the files that travelled with the launch are now, by their paths at the origin."""
    submitting: bool = False
    """An absolute path that does not exist here may well exist on the cluster."""
    known: Mapping[Path, str] = field(default_factory=dict)
    """For commands that only look: the digests that files had when the plan was run, in case they are gone."""
    launcher: Mapping[str, Any] | None = None
    """For a submitted launch: the command and the git commit at its origin."""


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


LARGE_BYTES = 16 << 20
"""From this size on, a file's digest is kept in the workspace, and the file does not travel with a launch."""


_PACKED = [[".gz"], [".bz2"], [".xz"], [".zst"]]


class Text(str):
    """Text from a plan or the command line, which knows the folder that it starts from if it is a path."""

    base: Path

    @classmethod
    def at(cls, text: str, base: Path) -> Self:
        result = cls(text)
        result.base = base
        return result


def locate(text: str | Path) -> Path:
    """The absolute path that a parameter's text stands for."""
    here, given = origin(), Path(text)
    if given.parts[:1] == ("~",):
        given = here.home.joinpath(*given.parts[1:])
    path = Path(os.path.normpath((text.base if isinstance(text, Text) else here.folder) / given))
    return here.copies.get(path, path)


def _raise(error: OSError) -> None:
    raise error


def _members(path: Path) -> list[Path]:
    """The file itself, or a folder's files less the hidden ones."""
    if not path.is_dir():
        return [path]
    found: list[Path] = []
    for folder, folders, files in os.walk(path, onerror=_raise, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        found += (Path(folder, name) for name in files if not name.startswith("."))
    return sorted(found)


@lru_cache(maxsize=4096)
def _hash(path: Path, stamp: str) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _stamp(path: Path) -> str:
    status = path.stat()
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _file_digest(path: Path) -> str:
    stamp = _stamp(path)
    if path.stat().st_size < LARGE_BYTES:
        return _hash(path, stamp)
    return remember(f"sha256 of {path} at {stamp}", lambda: _hash(path, stamp))


def digest_of(path: Path) -> str:
    if not path.is_dir():
        return _file_digest(path)
    listing = "".join(f"{member.relative_to(path)} {_file_digest(member)}\n" for member in _members(path))
    return hashlib.sha256(os.fsencode(listing)).hexdigest()


def copy_input(path: Path, copy: Path) -> None:
    """Just what the digest covers, so that a folder's `.git` or `.env` never travels."""
    for member in _members(path):
        (target := copy / member.relative_to(path)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(member, target)


def size_of(path: Path) -> int:
    return sum(member.stat().st_size for member in _members(path))


def is_small(path: Path) -> bool:
    return size_of(path) < LARGE_BYTES


def stamp_of(path: Path) -> str:
    """Changes whenever the file or folder is written to; much cheaper than its digest."""
    try:
        return ";".join(_stamp(member) for member in _members(path))
    except OSError:
        return "missing"


@dataclass(frozen=True)
class File:
    """A parameter that names a file. The key holds its content, never its path."""

    path: Path
    digest: str
    stamp: str
    _folders: ClassVar[bool] = False

    @classmethod
    def of(cls, text: Any) -> Self:
        if isinstance(text, cls):
            return text
        if not isinstance(text, str | Path) or text == "":
            raise InputError("expected a path.")
        path = locate(text)
        try:
            if origin().submitting and Path(text).is_absolute() and not path.exists():
                return cls(path, f"on the cluster at {path}", "")
            if not path.exists() and path in origin().known:
                return cls(path, origin().known[path], "")
            if not path.exists():
                near = did_you_mean(path.name, (each.name for each in path.parent.glob("*")))
                hint = near or "a relative path in a plan starts at the plan's folder."
                raise InputError(f"{path} does not exist; {hint}")
            if not path.is_file() and not (cls._folders and path.is_dir()):
                raise InputError(f"{path} is not a file; name a file{' or a folder' * cls._folders}.")
            stamp = stamp_of(path)
            return cls(path, digest_of(path), stamp)
        except OSError as error:
            raise InputError(f"cannot read {error.filename or path}: {error.strerror}.") from None

    @staticmethod
    def is_there(text: str | Path) -> bool:
        """Also true of a file that is gone, for a command that needs only its digest."""
        return locate(text).exists() or locate(text) in origin().known

    @property
    def ending(self) -> str:
        """What says how the content is to be read, such as `.csv` or `.jsonl.gz`."""
        endings = [] if self.path.is_dir() else Path(self.path.name.lower()).suffixes
        return "".join(endings[-2 if endings[-1:] in _PACKED else -1 :]).removeprefix(".txt")

    def verified_stamp(self) -> str:
        """The present stamp, provided that the content is still what the key holds."""
        stamp = stamp_of(self.path)
        try:
            if stamp == self.stamp or digest_of(self.path) == self.digest:
                return stamp
        except OSError as error:
            raise InputError(
                f"cannot read {error.filename or self.path} on {platform.node()} ({error.strerror}); "
                "once it is there, run again, and the job goes on from what it has saved."
            ) from None
        raise JobError(
            f"{self.path} changed while the plan was running; run again to use its new content, "
            "or restore it to go on from what was saved."
        )

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(cls.of, json_schema_input_schema=core_schema.str_schema())


@dataclass(frozen=True)
class FileOrFolder(File):
    """A parameter that names a file or a folder."""

    _folders: ClassVar[bool] = True


class FileTouched(Exception):
    """An input was written to or moved under a running job, so what the job has not yet saved cannot be trusted."""


class FileWatch:
    """Guards a job's saves, so that nothing on disk was computed from other content than its key holds.

    Comparing content at the end would miss a file that was edited and restored meanwhile. Its stamp shows that.
    """

    def __init__(self, files: Iterable[File] = ()) -> None:
        self._stamps = {file.path: file.verified_stamp() for file in files}

    def require_untouched(self) -> None:
        for path, stamp in self._stamps.items():
            if stamp_of(path) != stamp:
                raise FileTouched(f"{path} was written to or moved while the job ran")
