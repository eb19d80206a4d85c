"""Downloads pinned files into the user's cache, once."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrator import JobError

TIMEOUT_SECONDS = 60


def cache_folder() -> Path:
    import pooch

    return Path(os.environ.get("ORCHESTRATOR_CACHE") or pooch.os_cache("lm-memory-orchestrator")).expanduser()


@dataclass(frozen=True)
class Download:
    name: str
    sha256: str
    urls: Sequence[str]
    """Tried in turn."""
    way_out: str
    """What the user can do if none of them answers."""

    def fetch(self) -> Path:
        import pooch

        pooch.get_logger().setLevel("WARNING")
        problems = []
        for url in self.urls:
            try:
                downloader = pooch.HTTPDownloader(timeout=TIMEOUT_SECONDS)
                return Path(
                    pooch.retrieve(url, f"sha256:{self.sha256}", self.name, cache_folder(), downloader=downloader)
                )
            except OSError as error:
                status = getattr(getattr(error, "response", None), "status_code", None)
                problems.append(f"{url} ({f'HTTP {status}' if status else type(error).__name__})")
            except ValueError:
                problems.append(f"{url} (not the expected content)")
        raise JobError(f"cannot download {' or '.join(problems)}; {self.way_out}.")
