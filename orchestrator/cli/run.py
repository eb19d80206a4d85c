"""The commands that change a workspace or an MLflow store, and what they say at the end."""

from __future__ import annotations

import os
import time
from dataclasses import replace
from typing import Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.output import complain, count, duration, print_in_background, print_rows, say, some
from orchestrator.cli.progress import print_headline, watch
from orchestrator.cluster.supervisor import RESTARTED
from orchestrator.errors import JobError
from orchestrator.launch.driver import Ending, Launch, Requested, StopRequest
from orchestrator.launch.driver import sync as sync_study
from orchestrator.launch.queue import Selection, check, node_checks
from orchestrator.plan.reader import find_plan, read_plan
from orchestrator.plan.study import Study
from orchestrator.tables import as_text
from orchestrator.task.inputs import Gathered, leaves
from orchestrator.tracking.store import Store
from orchestrator.workspace.index import folder_of
from orchestrator.workspace.status import OpenStudy, Reasons, any_failure, load, open_study
from orchestrator.workspace.workspace import Workspace


def run(
    plan: options.Plan,
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    overrides: options.Overrides = None,
    where: options.Where = None,
    only: options.Only = None,
    force: options.Force = None,
    afresh: options.Afresh = False,
    partial: options.Partial = False,
    retry: options.Retry = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the plan and list what would run.")] = False,
    address: options.Address = None,
    tracking_uri: options.TrackingUri = None,
) -> None:
    """Do a plan's missing work, then print its headline tables."""
    from orchestrator.cluster import slurm
    from orchestrator.cluster.session import connect

    if os.environ.get(RESTARTED) or (address == slurm.ADDRESS and int(os.environ.get("SLURM_RESTART_COUNT", 0))):
        afresh = retry = False  # Those were meant for its first start.
    began, opened, stop = time.monotonic(), Workspace(workspace), StopRequest()
    store, asked = Store(opened, tracking_uri), Requested(only or (), force or (), afresh, partial, retry)
    launch = Launch(read_plan(find_plan(plan), overrides or (), where or ()), opened, asked, store, stop)
    if dry_run:
        loaded = replace(launch.loaded, depth="tables")
        _list_missing(loaded, launch.select(loaded.statuses), here=not address)
        return
    print_in_background()
    print_former_defaults(launch.loaded.study)
    ending = launch.run(lambda environment: connect(address, environment), watch)
    for step in () if ending.unfinished else only or launch.loaded.study.last_steps:
        print_headline(launch.loaded.study, opened, launch.loaded.statuses, step)
    print_ending(launch.loaded, ending, plan, time.monotonic() - began)
    print_unpublished(ending, store)
    if ending.unfinished and stop.is_warning and address == slurm.ADDRESS:
        if not ending.advanced:
            raise JobError("no job saved anything within this time limit, so it is not requeued; raise --time.")
        say("Requeued, to go on in the next allocation.")
        slurm.requeue()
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
    loaded = load(plan, workspace, overrides or (), where or ())
    loaded.workspace.require()
    store = Store(loaded.workspace, tracking_uri)
    ending = sync_study(loaded, store)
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
    loaded = open_study(
        read_plan(find_plan(plan), overrides or (), where or ()), Workspace(workspace), False, any_failure
    )
    download(loaded)
    say(f"All that the {count(len(loaded.study.jobs), 'job')} of this plan need is on this machine.")


def download(loaded: OpenStudy) -> None:
    with loaded.workspace.in_use():
        loaded.workspace.extend_memo(loaded.memo)
    for job in loaded.study.jobs.values():
        job.task.fetch()


def _list_missing(loaded: OpenStudy, selection: Selection, *, here: bool) -> None:
    """`here`: whether the jobs would run on this machine."""
    study, todo, forced = loaded.study, selection.todo, selection.forced
    check(study, loaded.statuses, todo := [*todo, *(key for key in selection.waiting if study.jobs[key].choices)])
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


def print_ending(loaded: OpenStudy, ending: Ending, plan: str, seconds: float) -> None:
    jobs = loaded.study.jobs
    say()
    if not (ending.ran or ending.failures or ending.unfinished):
        say("Nothing to do: the results were in the workspace.")
    else:
        say(f"Finished {count(ending.ran, 'job')} in {duration(seconds)}; the plan has {len(jobs):,}.")
    say(f"All results: {folder_of(loaded.workspace, loaded.study) / 'index.html'}")
    if ending.unfinished:
        complain(f"Stopped with {count(ending.unfinished, 'job')} left. The same command goes on from here.")
    if ending.failures:
        blocked = f", which kept {len(ending.blocked):,} more from starting" if ending.blocked else ""
        complain(f"{count(len(ending.failures), 'job')} failed{blocked}:")
        for key, failure in list(ending.failures.items())[:10]:
            complain(f"  {jobs[key].name}: {failure.message}")
        if any(failure.is_final(jobs[key].options.timeout) for key, failure in ending.failures.items()):
            complain("A job that diverged or timed out is not run again, unless you add --retry.")
        if step := next((jobs[key].cells[0].step for key in ending.blocked if _could_be_partial(loaded, key)), None):
            complain(f"For '{step}' to go on without the failed cells, give it `partial: true`, or add --partial.")
        if broken := next((key for key, failure in ending.failures.items() if not failure.bad_input), None):
            complain(f"For the details: orchestrator logs {plan} {jobs[broken].cells[0].step}")


def _could_be_partial(loaded: OpenStudy, key: str) -> bool:
    job = loaded.study.jobs[key]
    gathered = (value for _, value in leaves(job.task) if isinstance(value, Gathered))
    return not job.options.partial and any(loaded.statuses[cell.key].result for cells in gathered for cell in cells)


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
