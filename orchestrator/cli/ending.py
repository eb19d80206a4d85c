"""Says how a launch ended: its headline tables, its failures, and what MLflow lacks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from orchestrator.cli.output import complain, count, duration, print_table, say, some
from orchestrator.collect import results_of
from orchestrator.loading import Loaded
from orchestrator.plan.study import Study
from orchestrator.tables import as_text
from orchestrator.tracking.store import Store

if TYPE_CHECKING:
    from orchestrator.launch import Ending


def print_headlines(loaded: Loaded, only: list[str]) -> None:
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
            say(f"Report: {page}" + " (figures/ beside it has PNG, PDF and CSV)" * any(page.parent.glob("figures/*")))


def print_ending(loaded: Loaded, ending: Ending, plan: str, seconds: float) -> None:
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
