"""The commands that look into a workspace, and the one that frees space in it."""

import json
import signal
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import nullcontext, suppress
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from orchestrator.cli import options
from orchestrator.cli.output import complain, count, duration, megabytes, print_rows, print_table, say, some
from orchestrator.errors import InputError, JobError, suggest
from orchestrator.results import export as export_study
from orchestrator.results import results_of, write_file
from orchestrator.storage import try_lock
from orchestrator.task.context import CHOICE
from orchestrator.task.inputs import Input, located
from orchestrator.tracking.store import Store
from orchestrator.workspace.garbage import Garbage, find_garbage, needs_of, optimizer_states, stored_keys
from orchestrator.workspace.index import remove_links
from orchestrator.workspace.status import OpenStudy, Reasons, load, remaining, size_of
from orchestrator.workspace.workspace import LaunchRecord, Workspace


def status(
    plan: options.Plan,
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    overrides: options.Overrides = None,
    where: options.Where = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a list of cells as JSON.")] = False,
) -> None:
    """Show each cell's state, and why it would run."""
    loaded = load(plan, workspace, overrides or (), where or ())
    statuses, cells = loaded.statuses, loaded.study.cells
    reasons = Reasons(loaded.study, loaded.workspace, statuses)
    if as_json:
        print(
            json.dumps(
                [
                    {
                        "step": c.step,
                        "axes": c.axes,
                        "key": c.key,
                        "state": statuses[c.key].state,
                        "reason": reasons.of(c),
                        "folder": str(folder.output) if (folder := statuses[c.key].folder) else None,
                    }
                    for c in cells
                ]
            )
        )
        return
    print_rows(["cell", "state", "reason"], [[cell.name, statuses[cell.key].state, reasons.of(cell)] for cell in cells])
    counted: set[tuple[int, int]] = set()
    sizes = {
        step: sum(size_of(statuses[key], counted) for key in loaded.study.keys_of([step]))
        for step in loaded.study.steps
    }
    if any(sizes.values()):
        say(f"\nOn disk: {', '.join(f'{step} {megabytes(size)}' for step, size in sizes.items() if size)}.")
    states = Counter(status.state for status in statuses.values())
    say(f"\n{count(len(statuses), 'job')}: {', '.join(f'{number:,} {state}' for state, number in states.items())}.")
    if (left := remaining(loaded.study, statuses)).seconds:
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
    found = results_of(loaded.study, loaded.statuses, step, so_far=True)
    rows = found.table(table)
    if output:
        write_file(rows, output)
        say(f"Wrote {count(rows.num_rows, 'row')} to {output}.")
    else:
        print_table(rows)
        if table is None and len(found.tables) > 1:
            say(f"\nThis is the table '{found.tables[0]}'. With --table: {', '.join(found.tables[1:])}.")
    for line in found.lacks():
        complain(line)
    if found.missing:
        names = [f"{name} ({problem})" if problem else name for name, problem in found.missing.items()]
        complain(f"Missing, as not done: {some(names, 50)}")


def export(
    plan: options.Plan,
    folder: Annotated[Path, typer.Argument(metavar="FOLDER", help="A new folder.")],
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    overrides: options.Overrides = None,
    where: options.Where = None,
    weights: Annotated[bool, typer.Option("--weights", help="With the trained models.")] = False,
) -> None:
    """Write a study's results as a folder that a colleague can open without this program."""
    loaded = load(plan, workspace, overrides or (), where or ())
    export_study(loaded, folder, weights=weights)
    say(f"Wrote {folder / 'index.html'}.")
    if missing := [cell.name for cell in loaded.study.cells if not loaded.statuses[cell.key].result]:
        complain(f"Missing, as not done: {some(missing, 50)}")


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
        status = loaded.statuses[cell.key]
        folder = status.store.folder(status.attempt) if status.attempt else status.folder
        say(f"== {cell.name}: {status.state}" + (f" ({folder.root})" if folder else ""))
        text = (
            folder.log.read_text(encoding="utf-8", errors="replace").rstrip() if folder and folder.log.exists() else ""
        )
        failure = status.attempt.failure if status.attempt else None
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
    from orchestrator.tracking.store import experiments, runs_link, serving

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
    optimizers: Annotated[
        bool, typer.Option("--optimizer-states", help="Also those of finished trainings, which `continue_from` needs.")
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
        needed, awaited = set[str](), set[str]()
        for path in [path for path in launches if path not in forgotten]:
            needs = needs_of(launches[path], opened)
            needed, awaited = needed | needs.keys, awaited | needs.awaited
            if needs.doubt and launches[path].earlier:
                say(f"Keeping every job that {path.stem[:8]} ever had, as {needs.doubt}.")
        unknown = {key for key in stored_keys(opened) if (job := opened.job(key)).manifest() or job.unfinished()}
        unknown -= needed.union(*(launch.keys for launch in launches.values()))
        if unknown and not unclaimed:
            say(f"Keeping {count(len(unknown), 'job')} that no launch on record claims; --unclaimed lists them too.")
        garbage = find_garbage(opened, needed if unclaimed else needed | unknown)
        states = list(optimizer_states(opened, (needed | unknown) - awaited)) if optimizers else []
        for store, manifest, names in states:
            output = store.folder(manifest.attempt).output
            garbage.append(
                Garbage(output / Path(names[0]).parent, "an optimiser's state", [output / name for name in names])
            )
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
            for store, manifest, names in states:
                store.drop(manifest, names)
            for each in garbage:
                each.delete()
            for name in ("results", "weights"):
                remove_links(opened.root / name, Path.exists)
            for path in forgotten:
                path.unlink()
    total = f"{count(len(garbage), 'folder')}, {sum(sizes):,.1f} MB"
    say(f"\nDeleted {total}." if yes else f"\nNot needed: {total}. Nothing changes without --yes.")


def _named(name: str, launches: dict[Path, LaunchRecord]) -> list[Path]:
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


def on_a_result(function: Callable[..., Iterable[str]]) -> Callable[..., None]:
    """Make a command of a function that takes a finished cell, as an `Input`, and its own options, and yields lines."""

    def command(
        plan: options.Plan,
        step: options.Step,
        workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
        overrides: options.Overrides = None,
        where: options.Where = None,
        **own: Any,
    ) -> None:
        for line in function(_only_result(load(plan, workspace, overrides or (), where or ()), step), **own):
            say(line)

    shared, own = (list(signature(each, eval_str=True).parameters.values()) for each in (command, function))
    parameters = [*shared[:-1], *(each.replace(kind=each.KEYWORD_ONLY) for each in own[1:])]
    vars(command)["__signature__"], command.__doc__ = Signature(parameters), function.__doc__
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def _only_result(loaded: OpenStudy, step: str) -> Input:
    job, *others = (loaded.study.jobs[key] for key in dict.fromkeys(cell.key for cell in loaded.study.cells_of(step)))
    if others:
        names = some([each.name for each in (job, *others)])
        raise InputError(f"the step has several cells ({names}); choose one with --where.")

    def output_of(key: str) -> Path:
        status = loaded.statuses[key]
        if status.result is None:
            raise InputError(f"{job.name} is not done; run the plan first.")
        if damage := status.store.damage(status.result, "all"):
            raise InputError(f"{damage}; run the plan again to redo it.")
        return status.store.folder(status.result.attempt).output

    while job.task.candidates():
        job = loaded.study.jobs[json.loads((output_of(job.key) / CHOICE).read_bytes())]
    return Input(job.key, located(job.task, output_of), location=output_of(job.key))
