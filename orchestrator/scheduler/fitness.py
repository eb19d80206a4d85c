"""Whether a node can work for a launch: its libraries, its view of the workspace, and its locks."""

import platform
from contextlib import suppress
from functools import cache
from importlib import metadata

from orchestrator.scheduler.work import Site
from orchestrator.storage import try_lock

LIBRARIES = (
    "torch",
    "transformers",
    "tokenizers",
    "safetensors",
    "numpy",
    "pyarrow",
    "pydantic",
    "sacrebleu",
    "nltk",
    "ray",
)


@cache
def library_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def problem_with_node(site: Site) -> str | None:
    """What keeps this machine from working for a launch, if anything does."""
    node, workspace = f"the node {platform.node()}", site.workspace_lock.parents[1]
    for name, wanted in site.libraries.items():
        found = library_versions().get(name, "none")
        # A CPU build on the head and a CUDA build on the workers are one version. Ray checks Python's itself.
        if name != "python" and found.partition("+")[0] != wanted.partition("+")[0]:
            return f"{node} has {name} {found}, and the driver {wanted}; install the same versions on both."
    if not site.workspace_lock.exists():
        return (
            f"{node} cannot see the workspace {workspace}; put it on a file system that all nodes mount at that path."
        )
    try:
        if (lock := try_lock(site.workspace_lock)) is None:
            return None
        lock.close()
        reason = "the driver's lock is not visible there"
    except OSError as error:
        reason = str(error.strerror)
    return (
        f"{node} cannot share locks in the workspace {workspace} ({reason}); mount it writable and with flock support."
    )
