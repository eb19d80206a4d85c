"""Checksums of saved files, by which damage is told from a result."""

import gzip
import hashlib
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import JobError
from orchestrator.storage import files_under
from orchestrator.tables import read_table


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
