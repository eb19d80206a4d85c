"""Downloads pinned files into the user's cache, once, through dropped connections and busy servers."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from orchestrator import JobError

TIMEOUT_SECONDS = 60
PAUSES_SECONDS = (1.0, 3.0, 9.0)
Result = TypeVar("Result")


def cache_folder() -> Path:
    from platformdirs import user_cache_path

    return Path(os.environ.get("ORCHESTRATOR_CACHE") or user_cache_path("lm-memory-orchestrator")).expanduser()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__


def passing_trouble(error: Exception) -> str | None:
    """In words, a failure that another try may not meet: a busy server or a broken connection. None for any other."""
    for cause in _causes(error):
        if status := getattr(getattr(cause, "response", None), "status_code", None):
            return f"the server is busy, HTTP {status}" if status in (408, 429) or status >= 500 else None
        if type(cause).__module__.startswith(("requests", "urllib3", "httpx", "httpcore")):
            return f"the connection failed, {type(cause).__name__}"
    return None


def with_retries(download: Callable[[], Result]) -> Result:
    for pause in PAUSES_SECONDS:
        try:
            return download()
        except Exception as error:
            if not passing_trouble(error):
                raise
        time.sleep(pause)
    return download()


def trouble_of(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return passing_trouble(error) or (f"HTTP {status}" if status else " ".join(str(error).split())[:200])


@dataclass(frozen=True)
class Download:
    name: str
    sha256: str
    urls: Sequence[str]
    """Tried in turn."""
    way_out: str
    """What the user can do if none of them answers."""

    def fetch(self) -> Path:
        from filelock import FileLock

        if self._is_whole(path := cache_folder() / self.name):
            return path
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            if not self._is_whole(path):  # Another job may have got it meanwhile.
                self._download(path)
        return path

    def _is_whole(self, path: Path) -> bool:
        if not path.exists():
            return False
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == self.sha256

    def _download(self, path: Path) -> None:
        part, problems = path.with_name(f"{path.name}.part"), []
        for url in self.urls:
            try:
                for _ in range(1 + part.exists()):  # What an earlier try left may be what spoils it.
                    with_retries(partial(_append, url, part))
                    if self._is_whole(part):
                        part.replace(path)
                        return
                    part.unlink()
                problems.append(f"{url} (not the expected content)")
            except OSError as error:
                problems.append(f"{url} ({trouble_of(error)})")
        raise JobError(f"cannot download {' or '.join(problems)}; {self.way_out}.")


def _append(url: str, part: Path) -> None:
    """Get what the partial file still lacks, or all of it from a server that cannot resume."""
    import requests

    start = part.stat().st_size if part.exists() else 0
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if start and response.status_code == 416:  # There is no more.
            return
        response.raise_for_status()
        with part.open("ab" if response.status_code == 206 else "wb") as file:
            file.writelines(response.iter_content(1 << 16))
