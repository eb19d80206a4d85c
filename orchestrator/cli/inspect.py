"""The commands that only look."""

import json
import signal
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.output import complain, count, duration, print_rows, print_table, say, some
from orchestrator.collect import results_of
from orchestrator.errors import JobError
from orchestrator.export import export
from orchestrator.loading import load
from orchestrator.tracking.store import Store
from orchestrator.workspace.estimate import remaining
from orchestrator.workspace.reasons import Reasons
from orchestrator.workspace.workspace import Workspace


def status(
    plan: options.Plan,
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    overrides: options.Overrides = None,
    where: options.Where = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of cells as JSON.")] = False,
) -> None:
    """Show each cell's state, and why it would run."""
    loaded = load(plan, workspace, overrides or (), where or ())
    standings, cells = loaded.standings, loaded.study.cells
    reasons = Reasons(loaded.study, loaded.workspace, standings)
    if as_json:
        print(
            json.dumps(
                [
                    {
                        "step": c.step,
                        "axes": c.axes,
                        "key": c.key,
                        "state": standings[c.key].state,
                        "reason": reasons.of(c),
                        "folder": str(folder.output) if (folder := standings[c.key].folder) else None,
                    }
                    for c in cells
                ]
            )
        )
        return
    print_rows(
        ["cell", "state", "reason"], [[cell.name, standings[cell.key].state, reasons.of(cell)] for cell in cells]
    )
    states = Counter(standing.state for standing in standings.values())
    say(f"\n{count(len(standings), 'job')}: {', '.join(f'{number:,} {state}' for state, number in states.items())}.")
    if (left := remaining(loaded.study, standings)).seconds:
        at_once = max(1, states["running"])
        unknown = f", and {count(left.unknown, 'job')} of steps that have not finished one yet" if left.unknown else ""
        say(f"About {duration(left.seconds / at_once)} to go at {count(at_once, 'job')} at a time{unknown}.")


def results(
    plan: options.Plan,
    step: options.Step,
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    overrides: options.Overrides = None,
    where: options.Where = None,
    table: Annotated[str | None, typer.Option(metavar="NAME", help="A table other than the task's main one.")] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write it as .parquet, .jsonl or .csv.")] = None,
) -> None:
    """Show a step's table over its finished cells, with a column per axis."""
    loaded = load(plan, workspace, overrides or (), where or ())
    found = results_of(loaded.study, loaded.standings, step)
    rows = found.table(table)
    if output:
        export(rows, output)
        say(f"Wrote {count(rows.num_rows, 'row')} to {output}.")
    else:
        print_table(rows)
        if table is None and len(found.tables) > 1:
            say(f"\nThis is the table '{found.tables[0]}'. With --table: {', '.join(found.tables[1:])}.")
    if found.missing:
        names = [f"{name} ({problem})" if problem else name for name, problem in found.missing.items()]
        complain(f"Missing, as not done: {some(names, 50)}")


def logs(
    plan: options.Plan,
    step: options.Step,
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    overrides: options.Overrides = None,
    where: options.Where = None,
) -> None:
    """Show what a step's jobs printed, and their tracebacks."""
    loaded = load(plan, workspace, overrides or (), where or ())
    for cell in loaded.study.cells_of(step):
        standing = loaded.standings[cell.key]
        folder = standing.store.folder(standing.attempt) if standing.attempt else standing.folder
        say(f"== {cell.name}: {standing.state}" + (f" ({folder.root})" if folder else ""))
        text = (
            folder.log.read_text(encoding="utf-8", errors="replace").rstrip() if folder and folder.log.exists() else ""
        )
        failure = standing.attempt.failure if standing.attempt else None
        if failure and failure.message not in text:
            text = f"{text}\n{failure.message}".lstrip()
        if text:
            say(text)


def ui(
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    tracking_uri: options.TrackingUri = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="By default 5000, or a free one.")] = None,
) -> None:
    """Start MLflow's UI on the workspace, and print a link to the runs of each plan."""
    from orchestrator.tracking.ui import experiments, runs_link, serving

    opened = Workspace(workspace)
    opened.require()
    store = Store(opened, tracking_uri)
    found = experiments(store)

    def print_links(address: str) -> None:
        for name, experiment in found.items():
            say(f"{name}: {runs_link(address, experiment)}")
        if not found:
            say(f"{address} has no runs from this workspace yet; `orchestrator sync PLAN` writes them.")

    if store.is_server:
        print_links(store.shown)
        return
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt), serving(store, port) as (address, server):
        print_links(address)
        say("Ctrl-C stops the server.")
        raise JobError(f"MLflow's server ended with code {server.wait()}; see {opened.mlflow / 'ui.log'}.")
