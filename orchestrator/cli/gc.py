"""The command that frees space in a workspace."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.output import count, print_rows, say
from orchestrator.errors import InputError, suggest
from orchestrator.storage import try_lock
from orchestrator.workspace.garbage import find_garbage
from orchestrator.workspace.records import Launch
from orchestrator.workspace.workspace import Workspace


def gc(
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    yes: Annotated[bool, typer.Option("--yes", help="Delete what is listed.")] = False,
    forget: Annotated[
        list[str] | None,
        typer.Option(metavar="PLAN", help="Drop a plan's launches, by its name or file; or one of them, by its id."),
    ] = None,
) -> None:
    """List the jobs that no plan's latest launch needs. Each set of overrides counts as a plan."""
    opened = Workspace(workspace)
    opened.require()
    opened.lock.parent.mkdir(exist_ok=True)
    if (lock := try_lock(opened.lock) if yes else nullcontext()) is None:
        raise InputError("a launch is using this workspace; try again when it has ended.")
    with lock:
        launches = opened.launches()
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
        garbage = find_garbage(opened, forgotten)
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
            for path in forgotten:
                path.unlink()
            for each in garbage:
                each.delete()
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
