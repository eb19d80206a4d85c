"""Writes that a crash cannot tear, and locks that a crash cannot leave behind."""

import fcntl
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

STAGING = ".staging-"


def files_under(path: Path) -> list[Path]:
    """Files and links. Links are not followed."""
    if path.is_symlink() or path.is_file():
        return [path]
    return [each for child in sorted(path.iterdir()) for each in files_under(child)] if path.is_dir() else []


def flush(path: Path) -> None:
    """Force a file, or every file under a folder, onto the disk."""
    for file in files_under(path):
        if not file.is_symlink():
            with file.open("rb") as handle:
                os.fsync(handle.fileno())


def _staging(path: Path) -> Path:
    return path.with_name(f"{STAGING}{secrets.token_hex(4)}-{path.name}")


@contextmanager
def staged_file(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a name to write under. The file replaces `path` if the block ends without an error."""
    staging = _staging(path)
    try:
        yield staging
        if durable:
            flush(staging)
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def staged_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder to fill. It appears whole at `path` if the block ends without an error."""
    path.parent.mkdir(exist_ok=True)
    staging, replaced = _staging(path), _staging(path)
    staging.mkdir()
    try:
        yield staging
        flush(staging)
        if path.exists():
            path.rename(replaced)
        staging.rename(path)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        shutil.rmtree(replaced, ignore_errors=True)


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    with staged_file(path, durable=durable) as staging:
        staging.write_text(json.dumps(value), encoding="utf-8")


def read_json(path: Path, kind: type = dict) -> Any:
    """The file's value, or None where the file is missing or damaged."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return value if isinstance(value, kind) else None


def try_lock(path: Path, *, shared: bool = False) -> IO[bytes] | None:
    """Take an operating-system lock, held until the handle is closed or the process ends. None if it is taken."""
    handle = path.open("a+b")
    try:
        fcntl.flock(handle, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        handle.close()
        return None
    return handle


@contextmanager
def locked(path: Path, *, shared: bool = False) -> Iterator[None]:
    """Wait for a lock and hold it during the block."""
    with path.open("a+b") as handle:
        fcntl.flock(handle, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield


def is_locked(path: Path) -> bool:
    """Whether some process holds the lock exclusively."""
    try:
        with path.open("rb") as handle:
            fcntl.flock(handle, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False


def refresh(folder: Path) -> None:
    """Make NFS check its cache of a folder. For a minute it would else report files as absent that once were."""
    with suppress(FileNotFoundError):
        os.close(os.open(folder, os.O_RDONLY))
