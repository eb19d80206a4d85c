"""The command that frees space in a workspace."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.output import count, print_rows, say
from orchestrator.errors import InputError, suggest
from orchestrator.storage import try_lock
from orchestrator.workspace.garbage import find_garbage, needs_of, stored_keys
from orchestrator.workspace.records import Launch
from orchestrator.workspace.workspace import Workspace


def gc(
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    yes: Annotated[bool, typer.Option("--yes", help="Delete what is listed.")] = False,
    forget: Annotated[
        list[str] | None,
        typer.Option(metavar="PLAN", help="Drop a plan's launches, by its name or file; or one of them, by its id."),
    ] = None,
    unclaimed: Annotated[
        bool, typer.Option("--unclaimed", help="Also the jobs of which it is not on record which plan made them.")
    ] = False,
) -> None:
    """List the jobs that no plan needs, as it was last run or as it now stands. Each set of overrides counts."""
    opened = Workspace(workspace)
    opened.require()
    opened.lock.parent.mkdir(exist_ok=True)
    if (lock := try_lock(opened.lock) if yes else nullcontext()) is None:
        raise InputError("a launch is using this workspace; try again when it has ended.")
    with lock:
        launches = opened.launches()
        for path in sorted(set(opened.root.glob("launches/[!.]*.json")) - launches.keys()):
            raise InputError(
                f"{path} is damaged, so it is unknown what that plan needs; run the plan again, or delete this file."
            )
        forgotten = {path for name in forget or [] for path in _named(name, launches)}
        rows = [
            [
                path.stem[:8],
                launch.name,
                " ".join(
                    [*(f"--set {each}" for each in launch.overrides), *(f"--where {each}" for each in launch.where)]
                ),
                "forget" if path in forgotten else "keep",
            ]
            for path, launch in launches.items()
        ]
        print_rows(["id", "plan", "overrides", ""], rows)
        needed: set[str] = set()
        for path in [path for path in launches if path not in forgotten]:
            keys, problem = needs_of(launches[path], opened)
            needed |= keys
            if problem and launches[path].earlier:
                say(f"Keeping every job that {path.stem[:8]} ever had, as its plan cannot be read: {problem}.")
        unknown = {key for key in stored_keys(opened) if (job := opened.job(key)).manifest() or job.unfinished()}
        unknown -= needed.union(*(launch.keys for launch in launches.values()))
        if unknown and not unclaimed:
            say(f"Keeping {count(len(unknown), 'job')} that no launch on record claims; --unclaimed lists them too.")
        garbage = find_garbage(opened, needed if unclaimed else needed | unknown)
        sizes = [each.size() / 1e6 for each in garbage]
        if garbage:
            say()
            print_rows(
                ["folder", "what", "MB"],
                [
                    [str(each.folder.relative_to(opened.root)), each.what, size]
                    for each, size in zip(garbage, sizes, strict=True)
                ],
            )
        if yes:
            for each in garbage:
                each.delete()
            for path in forgotten:
                path.unlink()
    total = f"{count(len(garbage), 'folder')}, {sum(sizes):,.1f} MB"
    say(f"\nDeleted {total}." if yes else f"\nNot needed: {total}. Nothing changes without --yes.")


def _named(name: str, launches: dict[Path, Launch]) -> list[Path]:
    found = [
        path
        for path, launch in launches.items()
        if name in (launch.name, path.stem[:8]) or Path(name).resolve() == Path(launch.path).resolve()
    ]
    if not found:
        raise InputError(
            f"no plan called '{name}' has run in this workspace; "
            f"{suggest(name, dict.fromkeys(each.name for each in launches.values()))}"
        )
    return found
