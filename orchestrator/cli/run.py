"""The commands that change a workspace or an MLflow store."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.output import complain, count, duration, print_rows, print_table, say, some
from orchestrator.collect import results_of
from orchestrator.loading import Loaded, load
from orchestrator.signals import StopRequest
from orchestrator.tracking.store import Store
from orchestrator.workspace.reasons import Reasons

if TYPE_CHECKING:
    from orchestrator.launch import Ending


def run(
    plan: options.Plan,
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    overrides: options.Overrides = None,
    where: options.Where = None,
    only: options.Only = None,
    force: options.Force = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the plan and list what would run.")] = False,
    address: options.Address = None,
    tracking_uri: options.TrackingUri = None,
) -> None:
    """Do a plan's missing work, then print its headline tables."""
    from orchestrator.cli.progress import watch
    from orchestrator.launch import Launch

    began = time.monotonic()
    loaded = load(plan, workspace, overrides or (), where or ())
    if dry_run:
        _list_missing(loaded, only or [], force or [])
        return
    store, stop = Store(loaded.workspace, tracking_uri), StopRequest()
    ending = Launch(loaded, store, stop).run(only or [], force or [], address, watch)
    if not ending.unfinished:
        _print_headlines(loaded, only or [])
    _print_ending(loaded, ending, plan, time.monotonic() - began)
    _print_unpublished(ending, store)
    if ending.unfinished:
        raise typer.Exit(stop.exit_code or 1)
    if ending.failures:
        raise typer.Exit(2 if all(failure.bad_input for failure in ending.failures.values()) else 1)


def sync(
    plan: options.Plan,
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    overrides: options.Overrides = None,
    where: options.Where = None,
    tracking_uri: options.TrackingUri = None,
) -> None:
    """Bring an MLflow store, even an empty one, up to date from the workspace."""
    from orchestrator.launch import Launch

    loaded = load(plan, workspace, overrides or (), where or ())
    loaded.workspace.require()
    store = Store(loaded.workspace, tracking_uri)
    ending = Launch(loaded, store, StopRequest()).sync()
    if ending.unpublished or ending.store_problem:
        _print_unpublished(ending, store)
        raise typer.Exit(1)
    say(
        f"MLflow at {store.shown} is up to date: "
        f"{count(ending.ran, 'run')} in the experiment '{loaded.study.plan.name}'."
    )


def fetch(
    plan: options.Plan,
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    overrides: options.Overrides = None,
    where: options.Where = None,
) -> None:
    """Download all that a plan needs, for compute nodes without internet."""
    loaded = load(plan, workspace, overrides or (), where or ())
    with loaded.workspace.in_use():
        loaded.workspace.extend_memo(loaded.memo)
    for job in loaded.study.jobs.values():
        job.task.fetch()
    say(f"All that the {count(len(loaded.study.jobs), 'job')} of this plan need is on this machine.")


def _list_missing(loaded: Loaded, only: list[str], force: list[str]) -> None:
    from orchestrator.launch import check, select

    study = loaded.study
    selection = select(loaded, loaded.standings, only, force)
    todo, forced = selection.todo, selection.forced
    check(study, todo)
    reasons = Reasons(study, loaded.workspace, loaded.standings)
    jobs = [study.jobs[key] for key in todo]
    if jobs:
        rows = [
            [job.name, "forced" if job.key in forced else reasons.of(job.cells[0]) or "follows a forced job"]
            for job in jobs
        ]
        print_rows(["job", "reason"], rows)
    say(f"Would run {len(todo):,} of {count(len(study.jobs), 'job')}.")


def _print_headlines(loaded: Loaded, only: list[str]) -> None:
    """For each step that no other reads: its table `headline`, or else its main one, and its pages."""
    study = loaded.study
    read = {key for job in study.jobs.values() for key in job.inputs}
    for step in only or [step for step, cells in study.steps.items() if all(cell.key not in read for cell in cells)]:
        results = results_of(study, loaded.standings, step)
        pages = [page for _, folder in results.outputs for page in sorted(folder.glob("*.html"))]
        if results.tables or pages:
            say(f"\n{step}")
        if results.tables:
            print_table(results.table("headline" if "headline" in results.tables else None))
        for page in pages[:20]:
            say(f"Report: {page}" + " (figures/ beside it has PNG, PDF and CSV)" * (page.parent / "figures").is_dir())


def _print_ending(loaded: Loaded, ending: Ending, plan: str, seconds: float) -> None:
    jobs = loaded.study.jobs
    say()
    if not (ending.ran or ending.failures or ending.unfinished):
        say("Nothing to do: the results were in the workspace.")
    else:
        say(f"Finished {count(ending.ran, 'job')} in {duration(seconds)}; the plan has {len(jobs):,}.")
    if ending.unfinished:
        complain(f"Stopped with {count(ending.unfinished, 'job')} left. The same command goes on from here.")
    if ending.failures:
        blocked = f", which kept {ending.blocked:,} more from starting" if ending.blocked else ""
        complain(f"{count(len(ending.failures), 'job')} failed{blocked}:")
        for key, failure in list(ending.failures.items())[:10]:
            complain(f"  {jobs[key].name}: {failure.message}")
        if broken := next((key for key, failure in ending.failures.items() if not failure.bad_input), None):
            complain(f"For the details: orchestrator logs {plan} {jobs[broken].cells[0].step}")


def _print_unpublished(ending: Ending, store: Store) -> None:
    if ending.store_problem:
        complain(f"Cannot write to MLflow at {store.shown}: {ending.store_problem}")
    if ending.unpublished:
        names = some([job.name for job in ending.unpublished])
        complain(
            f"Unpublished: {count(len(ending.unpublished), 'job')} ({names}). `sync` or the next `run` catches up."
        )
