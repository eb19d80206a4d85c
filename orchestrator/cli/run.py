"""The commands that change a workspace or an MLflow store, and what they say at the end."""

from __future__ import annotations

import time
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.output import complain, count, duration, print_in_background, print_rows, print_table, say, some
from orchestrator.launch.driver import StopRequest
from orchestrator.launch.queue import Selection, check, node_checks, select
from orchestrator.plan.study import Study
from orchestrator.results import results_of
from orchestrator.tables import as_text
from orchestrator.tracking.store import Store
from orchestrator.workspace.status import OpenStudy, Reasons, load

if TYPE_CHECKING:
    from orchestrator.launch.driver import Ending


def run(
    plan: options.Plan,
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    overrides: options.Overrides = None,
    where: options.Where = None,
    only: options.Only = None,
    force: options.Force = None,
    afresh: options.Afresh = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the plan and list what would run.")] = False,
    address: options.Address = None,
    tracking_uri: options.TrackingUri = None,
) -> None:
    """Do a plan's missing work, then print its headline tables."""
    from orchestrator.cli.progress import watch
    from orchestrator.cluster.session import connect
    from orchestrator.launch.driver import Launch

    began = time.monotonic()
    if dry_run:
        loaded = load(plan, workspace, overrides or (), where or (), "tables")
        _list_missing(loaded, select(loaded, loaded.statuses, only or [], force or [], afresh), here=not address)
        return
    loaded = load(plan, workspace, overrides or (), where or ())
    store, stop = Store(loaded.workspace, tracking_uri), StopRequest()
    print_in_background()
    print_former_defaults(loaded.study)
    ending = Launch(loaded, store, stop).run(partial(connect, address), watch, only or [], force or [], afresh)
    if not ending.unfinished:
        print_headlines(loaded, only or [])
    print_ending(loaded, ending, plan, time.monotonic() - began)
    print_unpublished(ending, store)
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
    from orchestrator.launch.driver import Launch

    loaded = load(plan, workspace, overrides or (), where or ())
    loaded.workspace.require()
    store = Store(loaded.workspace, tracking_uri)
    ending = Launch(loaded, store, StopRequest()).sync()
    if ending.unpublished or ending.store_problem:
        print_unpublished(ending, store)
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


def _list_missing(loaded: OpenStudy, selection: Selection, *, here: bool) -> None:
    """`here`: whether the jobs would run on this machine."""
    study, todo, forced = loaded.study, selection.todo, selection.forced
    check(study, loaded.statuses, todo)
    for check_node in node_checks(study, todo) if here else []:
        check_node()
    print_former_defaults(study)
    reasons = Reasons(study, loaded.workspace, loaded.statuses)
    jobs = [study.jobs[key] for key in todo]
    if jobs:
        rows = [
            [job.name, "forced" if job.key in forced else reasons.of(job.cells[0]) or "follows a forced job"]
            for job in jobs
        ]
        print_rows(["job", "reason"], rows)
    say(f"Would run {len(todo):,} of {count(len(study.jobs), 'job')}.")


def print_headlines(loaded: OpenStudy, only: list[str]) -> None:
    """For each step that no other reads: its table `headline`, or else its main one, and its pages."""
    study = loaded.study
    read = {key for job in study.jobs.values() for key in job.inputs}
    for step in only or [step for step, cells in study.steps.items() if all(cell.key not in read for cell in cells)]:
        results = results_of(study, loaded.statuses, step)
        pages = [page for _, folder in results.outputs for page in sorted(folder.glob("*.html"))]
        if results.tables or pages:
            say(f"\n{step}")
        if results.tables:
            print_table(results.table("headline" if "headline" in results.tables else None))
        for page in pages[:20]:
            say(f"Report: {page}" + " (figures/ beside it has PNG, PDF and CSV)" * any(page.parent.glob("figures/*")))


def print_ending(loaded: OpenStudy, ending: Ending, plan: str, seconds: float) -> None:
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


def print_unpublished(ending: Ending, store: Store) -> None:
    if ending.store_problem:
        complain(f"Cannot write to MLflow at {store.shown}: {ending.store_problem}")
    if ending.unpublished:
        names = some([job.name for job in ending.unpublished])
        complain(
            f"Unpublished: {count(len(ending.unpublished), 'job')} ({names}). `sync` or the next `run` catches up."
        )


def print_former_defaults(study: Study) -> None:
    for step, values in study.former_defaults.items():
        kept = ", ".join(f"{name}: {as_text(value)}" for name, value in values.items())
        say(f"'{step}' keeps the defaults that an earlier release ran it with ({kept}); to change them, give others.")
