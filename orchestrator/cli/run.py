"""The commands that change a workspace or an MLflow store."""

import time
from functools import partial
from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.ending import print_ending, print_former_defaults, print_headlines, print_unpublished
from orchestrator.cli.output import count, print_in_background, print_rows, say
from orchestrator.loading import Loaded, load
from orchestrator.selection import Selection, check, node_checks, select
from orchestrator.signals import StopRequest
from orchestrator.tracking.store import Store
from orchestrator.workspace.reasons import Reasons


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
    from orchestrator.launch import Launch

    began = time.monotonic()
    if dry_run:
        loaded = load(plan, workspace, overrides or (), where or (), "tables")
        _list_missing(loaded, select(loaded, loaded.standings, only or [], force or [], afresh), here=not address)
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
    from orchestrator.launch import Launch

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


def _list_missing(loaded: Loaded, selection: Selection, *, here: bool) -> None:
    """`here`: whether the jobs would run on this machine."""
    study, todo, forced = loaded.study, selection.todo, selection.forced
    check(study, loaded.standings, todo)
    for check_node in node_checks(study, todo) if here else []:
        check_node()
    print_former_defaults(study)
    reasons = Reasons(study, loaded.workspace, loaded.standings)
    jobs = [study.jobs[key] for key in todo]
    if jobs:
        rows = [
            [job.name, "forced" if job.key in forced else reasons.of(job.cells[0]) or "follows a forced job"]
            for job in jobs
        ]
        print_rows(["job", "reason"], rows)
    say(f"Would run {len(todo):,} of {count(len(study.jobs), 'job')}.")
