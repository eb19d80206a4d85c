"""Reads the TED talks corpus of Qi et al. (2018; CC BY-NC-ND 4.0) from its archive or a folder."""

import shutil
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from orchestrator import InputError
from tasks.downloads import Download

_ADDRESS = "http://www.phontron.com/data/qi18naacl-dataset.tar.gz"
ARCHIVE = Download(
    "qi18naacl-dataset.tar.gz",
    "216a86c3df4d4f522856fe9b920ff5be6b394d769cc88974ae8f9f5546953bbc",
    [_ADDRESS, f"https://web.archive.org/web/20240301220426if_/{_ADDRESS}"],
    "get the archive another way and give it as `path` (in the shipped plans, --set ted=PATH)",
)
PUBLISHED_PAIRS = ("pt-en", "ru-en", "tr-en")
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
def opened(path: Path, pair: str) -> Iterator[Files]:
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
