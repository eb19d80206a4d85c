"""Reads sentence pairs: from two aligned files, from one table, from the TED corpus, or made by rule."""

import random
import re
import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from pathlib import Path, PurePosixPath
from typing import Any

from orchestrator import InputError
from tasks.data.downloads import Download
from tasks.data.tables import RECORD_FORMATS, MissingColumns, column_name, read_grid, read_rows, records
from tasks.data.text import format_of, lines

_LANGUAGES = (
    "arabic|chinese|czech|dutch|english|finnish|french|german|greek|hebrew|hindi|italian|japanese|korean|mandarin|"
    "persian|polish|portuguese|romanian|russian|spanish|swedish|thai|turkish|ukrainian|vietnamese"
)
_CODES = (
    "ar|cs|de|el|en|es|fa|fi|fr|he|hi|it|ja|ko|nl|pl|pt|ro|ru|sv|th|tr|uk|vi|zh|cmn|deu|eng|fra|jpn|kor|por|rus|spa"
)
_SIDES = "src|tgt|trg|source|target|input|output|original|translation|sentence|text"
_COLUMN_NAME = re.compile(
    rf"(text[_ ]|sentence[_ ])?({_LANGUAGES}|{_CODES}|{_SIDES}|[01])"
    r"([-_]\w{2,4}|[_ ](text|sentence))?"
)
Pair = tuple[int, str, str]
"""Line or row number, source, target."""
Pairs = Iterator[Pair]
HEAD_ROWS = 1000
"""Those that decide whether a table has a header."""


def read_table_of_pairs(path: Path, columns: list[str] | list[int] | None) -> Pairs:
    names = [name for name in columns or () if isinstance(name, str)]
    numbers = [number - 1 for number in columns or () if isinstance(number, int)]
    if not numbers:
        try:
            pairs = _named(path, names or ["source", "target"])
            return chain(list(islice(pairs, 1)), pairs)
        except MissingColumns:
            if names:
                raise
    if format_of(path) in RECORD_FORMATS:
        line, first = next(records(path), (1, {}))
        if isinstance(first, list):
            return _numbered(path, ((line, list(map(str, cells))) for line, cells in records(path)), numbers)
        fields = first if isinstance(first, dict) else {}
        nested = (each for each in fields.values() if isinstance(each, dict))
        inner = next((each for each in nested if each and all(isinstance(cell, str) for cell in each.values())), None)
        texts = [name for name, cell in fields.items() if isinstance(cell, str)]
        keys = texts if len(texts) == 2 and not numbers else list(inner or fields)
        return _named(path, [keys[number] for number in _sides(f"{path}:{line}", len(keys), numbers)])
    return _numbered(path, read_grid(path)[0], numbers)


def _named(path: Path, names: list[str]) -> Pairs:
    rows = ((row.line, [row.cells[column_name(name)] for name in names]) for row in read_rows(path, names))
    return ((line, _text(source, path, line), _text(target, path, line)) for line, (source, target) in rows)


def _text(cell: Any, path: Path, line: int) -> str:
    if isinstance(cell, list | dict):
        raise InputError(f"{path}:{line}: a side of the pair is not text; write each sentence as one string.")
    return "" if cell is None else str(cell)


def _sides(place: str, width: int, numbers: list[int]) -> list[int]:
    if width <= max(numbers or [1]):
        raise InputError(f"{place}: only {width} of {max(numbers or [1]) + 1} cells; complete the row or remove it.")
    if width > 2 and not numbers:
        raise InputError(
            f"{place}: {width} cells, and no header with source and target; name the two, as in `columns: [1, 2]`, "
            "or put quotes around a cell that holds the separator."
        )
    return numbers or [0, 1]


def _numbered(path: Path, rows: Iterator[tuple[int, list[str]]], numbers: list[int]) -> Pairs:
    """The first row of several cells is a header if it names languages, or sides, in the two columns."""
    grid = list(islice(rows, HEAD_ROWS))
    top = next((at for at, (_, cells) in enumerate(grid) if sum(map(bool, cells)) > 1), 0)
    for _, cells in grid[top : top + 1]:
        named = [at for at, cell in enumerate(cells) if _COLUMN_NAME.fullmatch(cell.lower())]
        if len(cells) == 2 and named and re.fullmatch(r"[a-z]{2,3} [a-z]{2,3}", " ".join(cells)):
            named = [0, 1]  # A known language's code, and another's.
        has_sentences = 2 * sum(" " in row[0] for _, row in grid) >= len(grid)
        if len(cells) == 2 and named and has_sentences and all(map(str.isalpha, cells)):
            named = [0, 1]  # A known language's name, and another's.
        if {*numbers} <= {*named} and len(named) >= 2:
            grid, numbers = grid[top + 1 :], numbers or (named if len(named) == 2 < len(cells) else [])
    for line, cells in chain(grid, rows):
        source, target = _sides(f"{path}:{line}", len(cells) if numbers or any(cells[2:]) else len(cells[:2]), numbers)
        yield line, cells[source], cells[target]


def read_aligned(source: Path, target: Path) -> Pairs:
    counts = [0, 0]
    for number, both in enumerate(zip_longest(lines(source), lines(target)), 1):
        if None not in both:
            counts = [number, number]
            if any(both):
                yield number, both[0].strip(), both[1].strip()
        elif any(both):  # Blank lines at the very end shift nothing.
            counts[both[0] is None] = number
    if counts[0] != counts[1]:
        raise InputError(f"{source} has {counts[0]} lines and {target} has {counts[1]}; they must match line for line.")


_ADDRESS = "http://www.phontron.com/data/qi18naacl-dataset.tar.gz"
TED_ARCHIVE = Download(
    "qi18naacl-dataset.tar.gz",
    "216a86c3df4d4f522856fe9b920ff5be6b394d769cc88974ae8f9f5546953bbc",
    [_ADDRESS, f"https://web.archive.org/web/20240301220426if_/{_ADDRESS}"],
    "get the archive another way and give it as `path` (in the shipped plans, --set ted=PATH)",
)
TED_PAIRS = ("pt-en", "ru-en", "tr-en")
MAX_UNPACKED_BYTES = 8 << 30
_ENDINGS = {"train": "train", "valid": "dev", "test": "test"}

Files = dict[str, tuple[Path, Path]]


def _names(pair: str) -> tuple[str, dict[str, list[str]]]:
    languages = pair.split("-")
    return "_to_".join(languages), {
        split: [f"{each}.{ending}" for each in languages] for split, ending in _ENDINGS.items()
    }


def _in_folder(folder: Path, pair: str, origin: Path) -> Files:
    name, files = _names(pair)
    wanted = [file for both in files.values() for file in both]
    for inside in (folder / name, folder / "datasets" / name, folder):
        if all((inside / file).is_file() for file in wanted):
            return {split: (inside / source, inside / target) for split, (source, target) in files.items()}
    raise InputError(f"{origin} has no {name} with {', '.join(wanted)}; check the path and the language pair.")


@contextmanager
def ted_files(path: Path, pair: str) -> Iterator[Files]:
    """Each split's source and target file."""
    if path.is_dir():
        yield _in_folder(path, pair, path)
        return
    with tempfile.TemporaryDirectory() as temporary:
        _unpack(path, pair, Path(temporary))
        yield _in_folder(Path(temporary), pair, path)


def _unpack(archive: Path, pair: str, folder: Path) -> None:
    """Only the six files are written, under names of our own, so an archive cannot write anywhere else."""
    name, files = _names(pair)
    wanted, size = {(name, file) for both in files.values() for file in both}, 0
    try:
        with tarfile.open(archive, "r|*") as members:
            for member in members:
                if (size := size + member.size + tarfile.BLOCKSIZE) > MAX_UNPACKED_BYTES:
                    raise InputError(
                        f"{archive} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB; "
                        "unpack the pair that you need and give its folder."
                    )
                parts = PurePosixPath(member.name).parts[-2:]
                if parts in wanted and member.isfile() and (content := members.extractfile(member)):
                    with (folder / parts[1]).open("wb") as file:
                        shutil.copyfileobj(content, file)
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise InputError(
            f"{archive} is not a whole tar archive ({error}); get it again, or give an unpacked folder."
        ) from None


PAIRS = {"train": 6000, "valid": 200, "test": 200}
_NOUNS = {
    "gato": "cat",
    "perro": "dog",
    "lobo": "wolf",
    "oso": "bear",
    "pato": "duck",
    "toro": "bull",
    "mono": "monkey",
    "zorro": "fox",
    "conejo": "rabbit",
    "caballo": "horse",
}
_ADJECTIVES = {
    "rojo": "red",
    "negro": "black",
    "blanco": "white",
    "viejo": "old",
    "alto": "tall",
    "lento": "slow",
    "gordo": "fat",
    "bueno": "good",
}
_VERBS = {"mira": "watches", "sigue": "follows", "busca": "seeks", "oye": "hears", "ayuda": "helps", "llama": "calls"}
_ARTICLES = {"el": "the", "este": "this", "ese": "that", "mi": "my"}


def _phrase(generator: random.Random) -> tuple[list[str], list[str]]:
    article, noun = (generator.choice(list(words)) for words in (_ARTICLES, _NOUNS))
    adjectives = generator.sample(list(_ADJECTIVES), generator.randint(0, 1))
    return [article, noun, *adjectives], [_ARTICLES[article], *map(_ADJECTIVES.__getitem__, adjectives), _NOUNS[noun]]


def generated_pairs(split: str) -> list[tuple[str, str]]:
    """No sentence is in two splits."""
    generator = random.Random(0)
    pairs: dict[str, str] = {}
    while len(pairs) < sum(PAIRS.values()):
        subject, verb, victim = _phrase(generator), generator.choice(list(_VERBS)), _phrase(generator)
        pairs[" ".join([*subject[0], verb, *victim[0]])] = " ".join([*subject[1], _VERBS[verb], *victim[1]])
    start = sum(PAIRS[each] for each in list(PAIRS)[: list(PAIRS).index(split)])
    return list(pairs.items())[start : start + PAIRS[split]]
