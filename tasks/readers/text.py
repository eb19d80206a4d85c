"""Reads UTF-8 text line by line, plain or gzip."""

import gzip
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path

from orchestrator import InputError

MAX_LINE_BYTES = 16 << 20
MAX_UNPACKED_BYTES = 256 << 30


def format_of(path: Path) -> str:
    """The file's ending in lower case, less any `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def composed(text: str) -> str:
    """An accent that is stored apart from its letter looks the same, but would be cut into other tokens."""
    return unicodedata.normalize("NFC", text)


def raw_lines(path: Path) -> Iterator[str]:
    """The lines with their endings. Only a line feed ends a line, so a stray CR or U+2028 never adds one."""
    number = size = 0
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            while line := file.readline(MAX_LINE_BYTES + 1):
                number, size = number + 1, size + len(line)
                if len(line) > MAX_LINE_BYTES:
                    raise InputError(
                        f"{path}:{number}: a line of over {MAX_LINE_BYTES >> 20} MiB; break it into lines."
                    )
                if size > MAX_UNPACKED_BYTES:
                    raise InputError(f"{path}: over {MAX_UNPACKED_BYTES >> 30} GiB of text; use a part of it.")
                if b"\0" in line:
                    raise InputError(f"{path}:{number}: not UTF-8 text (it has NUL bytes); save the file as UTF-8.")
                yield composed(line.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise InputError(f"{path}:{number}: not UTF-8 text; save the file as UTF-8.") from None
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path}: not a whole gzip file ({error}); get it again, or drop .gz from its name.") from None


def lines(path: Path) -> Iterator[str]:
    """The lines without their endings or trailing white space."""
    for number, line in enumerate(raw_lines(path), 1):
        if number == 1 and not line.endswith("\n") and "\r" in line.rstrip():
            raise InputError(f"{path}:1: its lines end in a carriage return alone; save it with LF or CRLF line ends.")
        yield line.rstrip()
