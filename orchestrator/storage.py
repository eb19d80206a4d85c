"""Files that a crash cannot tear or leave locked, and checksums that show damage."""

import fcntl
import gzip
import hashlib
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from orchestrator.errors import JobError
from orchestrator.tables import read_table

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


class Checksum(NamedTuple):
    size: int
    modified: int
    """In nanoseconds. While it stays, a quick look need not read the file."""
    sha256: str


def sha256_of(path: Path) -> str:
    """For a link, that of where it points."""
    if path.is_symlink():
        return hashlib.sha256(os.fsencode(path.readlink())).hexdigest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums_of(folder: Path) -> dict[str, Checksum]:
    return {
        str(path.relative_to(folder)): Checksum((status := path.lstat()).st_size, status.st_mtime_ns, sha256_of(path))
        for path in files_under(folder)
    }


def is_intact(path: Path, sha256: str | None) -> bool:
    """Without a recorded checksum, as far as the file's own format can tell."""
    from safetensors import SafetensorError, safe_open

    try:
        if sha256:
            return sha256_of(path) == sha256
        if path.is_symlink() or not path.exists():
            return path.is_symlink()
        if path.suffix == ".parquet":
            read_table(path.parent, path.stem)
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
        elif path.suffix == ".gz":
            with gzip.open(path) as file:
                file.seek(0, os.SEEK_END)
        return path.stat().st_size > 0 or path.suffix != ".json"
    except (FileNotFoundError, JobError, SafetensorError, gzip.BadGzipFile, EOFError, zlib.error):
        return False


def first_damaged(folder: Path, recorded: Mapping[str, str] | None) -> Path | None:
    """The first file that does not have its recorded SHA-256, or without a record, that cannot be read."""
    expected = dict.fromkeys(files_under(folder)) if recorded is None else {folder / n: s for n, s in recorded.items()}
    return next((path for path, sha256 in expected.items() if not is_intact(path, sha256)), None)


def hold_the_same(one: Path, other: Path) -> bool:
    """Tables and packed files are compared by what they hold, since equal content can be written in other bytes.

    The `other` table may have gained columns.
    """
    if sha256_of(one) == sha256_of(other):
        return True
    if one.suffix == ".parquet":
        old, new = read_table(one.parent, one.stem), read_table(other.parent, other.stem)
        return bool(old.equals(new.select([name for name in new.column_names if name in old.column_names])))
    return one.suffix == ".gz" and gzip.decompress(one.read_bytes()) == gzip.decompress(other.read_bytes())


SHARED_BYTES = 1 << 20


def share_equal_weights(folder: Path, checksums: dict[str, Checksum], index: Path) -> None:
    """Replace large files of weights by hard links to equal ones. `index` has a link to one file of each checksum."""
    for name, checksum in checksums.items():
        if checksum.size < SHARED_BYTES or not name.endswith(".safetensors"):
            continue
        path, entry = folder / name, index / checksum.sha256
        with suppress(OSError):  # Where the file system cannot link, both copies stay.
            index.mkdir(exist_ok=True)
            if entry.exists() and sha256_of(entry.resolve()) == checksum.sha256:
                with staged_file(path, durable=False) as link:
                    link.hardlink_to(entry.resolve())
                checksums[name] = checksum._replace(modified=path.stat().st_mtime_ns)
            else:
                entry.unlink(missing_ok=True)
                entry.symlink_to(os.path.relpath(path, index))
