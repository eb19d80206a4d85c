"""Reads UTF-8 text line by line, plain or compressed, and holds a part of it out."""

import hashlib
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, PositiveInt

from orchestrator import InputError

COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
MAX_LINE_BYTES = 16 << 20
MAX_UNPACKED_BYTES = 256 << 30


def format_of(path: Path) -> str:
    """The file's ending in lower case, less that of its compression."""
    return Path(path.stem if path.suffix.lower() in COMPRESSED else path.name).suffix.lower()


def composed(text: str) -> str:
    """An accent that is stored apart from its letter looks the same, but would be cut into other tokens."""
    return unicodedata.normalize("NFC", text)


def _opened(path: Path) -> Any:
    if path.suffix.lower() not in COMPRESSED:
        return path.open("rb")
    import smart_open

    return smart_open.open(path.absolute(), "rb", compression=path.suffix.lower())


def raw_lines(path: Path) -> Iterator[str]:
    """The lines with their endings. Only a line feed ends a line, so a stray CR or U+2028 never adds one."""
    number = size = 0
    try:
        with _opened(path) as file:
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
    except Exception as error:  # Each compression has an error class of its own.
        if isinstance(error, InputError | MemoryError) or getattr(error, "errno", None):
            raise
        raise InputError(
            f"{path}: not a whole {path.suffix} file ({error}); get it again, or drop that ending from its name."
        ) from None


def lines(path: Path) -> Iterator[str]:
    """The lines without their endings or trailing white space."""
    for number, line in enumerate(raw_lines(path), 1):
        if number == 1 and not line.endswith("\n") and "\r" in line.rstrip():
            raise InputError(f"{path}:1: its lines end in a carriage return alone; save it with LF or CRLF line ends.")
        yield line.rstrip()


Amount = PositiveInt | Annotated[float, Field(gt=0, lt=1)]
"""A count, or a share."""


def is_amount(given: Any) -> bool:
    return isinstance(given, int | float)


def hold_out(texts: Iterable[str], valid: Any, test: Any, seed: int) -> Callable[[str], str]:
    """The function that gives a text's split. Texts are ranked by a seeded hash, so equal ones stay together."""
    import numpy as np

    def rank(text: str) -> int:
        normal = f"{seed} {' '.join(text.casefold().split())}"
        return int.from_bytes(hashlib.blake2b(normal.encode(), digest_size=7).digest())

    ranks, taken, bounds = np.fromiter(map(rank, texts), np.int64), 0, {}
    ranks.sort()
    for split, amount in {"test": test, "valid": valid}.items():
        if is_amount(amount):
            taken += amount if isinstance(amount, int) else max(1, round(amount * len(ranks)))
            if taken >= len(ranks) or ranks[taken - 1] == ranks[-1]:
                raise InputError(
                    f"holding this out of {len(ranks):,} would leave nothing to train on; lower it.", field=split
                )
            bounds[split] = int(ranks[taken - 1])
            taken = int(ranks.searchsorted(bounds[split], "right"))

    def split_of(text: str) -> str:
        own = rank(text)
        return next((split for split, bound in bounds.items() if own <= bound), "train")

    return split_of


MATERIALS = Path(__file__).parent / "materials"
