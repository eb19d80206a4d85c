"""Shows a launch while it runs: a live table on a terminal, plain lines in a log."""

import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from orchestrator.cli.output import duration, print_table, printable, say
from orchestrator.launch.queue import Change, JobQueue
from orchestrator.plan.study import Job, Study
from orchestrator.results import results_of
from orchestrator.task.context import Progress
from orchestrator.workspace.index import folder_of, path_of
from orchestrator.workspace.status import JobStatus
from orchestrator.workspace.workspace import Workspace

FRAME_SECONDS = 0.5
MOST_RUNNING_SHOWN = 12


def _in_words(progress: Progress) -> str:
    return f"{progress}, about {duration(progress.seconds_left)} left" if progress.seconds_left else str(progress)


def print_headline(study: Study, workspace: Workspace, statuses: Mapping[str, JobStatus], step: str) -> None:
    """A step's table `headline`, or else its main one, and its pages."""
    results, folder = results_of(study, statuses, step), folder_of(workspace, study)
    pages = [
        folder / path_of(cell) / page.name for cell, output in results.outputs for page in sorted(output.glob("*.html"))
    ]
    if results.tables or pages:
        say(f"\n{step}")
    if results.tables:
        print_table(results.table("headline" if "headline" in results.tables else None))
    for line in results.lacks():
        say(line)
    for page in pages[:20]:
        say(f"Report: {page}" + " (figures/ beside it has their files)" * any(page.parent.glob("figures/*")))


class _Display:
    def __init__(self, queue: JobQueue) -> None:
        self._queue = queue
        self._began = time.monotonic()
        self._shown = self._began
        self._started: dict[str, float] = {}
        self._totals = Counter(queue.study.jobs[key].cells[0].step for key in queue.requests)
        self._ended: dict[Change, Counter[str]] = {"done": Counter(), "failed": Counter()}
        self.live: Live | None = None

    def on_change(self, job: Job, change: Change, note: str) -> None:
        if change == "started":
            self._started.setdefault(job.key, time.monotonic())
        elif change in self._ended:
            self._ended[change][job.cells[0].step] += 1
            if change == "done" and not note:
                note = duration(time.monotonic() - self._started.pop(job.key))
        if self.live is None or (change != "done" and (change != "started" or note)):
            self._line(
                f"{change:<11} {job.name}{': ' if note else ''}{note}",
                "red" if change == "failed" else "",
            )
        if change == "done" and job.options.priority > 0:
            self._show_early(job.cells[0].step)

    def _show_early(self, step: str) -> None:
        """What was wanted first is shown as soon as it is there."""
        queue = self._queue
        keys = queue.study.keys_of([step])
        if queue.remaining and step in queue.study.last_steps and keys <= queue.results.keys():
            statuses = {key: JobStatus("done", queue.workspace.job(key), queue.results[key]) for key in keys}
            print_headline(queue.study, queue.workspace, statuses, step)
            say()

    def _line(self, text: str, style: str = "") -> None:
        if self.live:
            self.live.console.print(Text(printable(text), style=style), soft_wrap=True)
        else:
            say(f"{time.strftime('%H:%M:%S')} [{self._ended['done'].total()}/{self._totals.total()}] {text}")

    def refresh(self) -> None:
        now = time.monotonic()
        # A log gets a line every ten seconds at first, and every five minutes in a long run.
        if now - self._shown < (FRAME_SECONDS if self.live else min(max(10, (now - self._began) / 10), 300)):
            return
        self._shown = now
        if self.live:
            self.live.update(self.frame(), refresh=True)
            return
        for opened in list(self._queue.open.values())[:MOST_RUNNING_SHOWN]:
            if progress := Progress.of(opened.work.folder):
                self._line(f"{'running':<11} {opened.job.name}: {_in_words(progress)}")

    def frame(self) -> Table:
        table = Table.grid(padding=(0, 2))
        for step, total in self._totals.items():
            done, failed = self._ended["done"][step], self._ended["failed"][step]
            counts = Text(f"{done}/{total}").append(f", {failed} failed" if failed else "", "red")
            table.add_row(Text(step, "bold"), ProgressBar(total, done, 30), counts)
        for opened in list(self._queue.open.values())[:MOST_RUNNING_SHOWN]:
            progress = Progress.of(opened.work.folder)
            bar = ProgressBar(progress.total, progress.done, 30) if progress else ProgressBar(None, 0, 30)
            table.add_row(
                Text(printable(f"  {opened.job.name}")), bar, Text(printable(_in_words(progress)) if progress else "")
            )
        table.add_row(Text(duration(time.monotonic() - self._began), "dim"))
        return table


@contextmanager
def watch(queue: JobQueue) -> Iterator[Callable[[], None]]:
    display = _Display(queue)

    def harmless(show: Callable[..., None]) -> Callable[..., None]:
        def call(*arguments: Any) -> None:
            with suppress(Exception):  # No failure to show progress may stop the work.
                show(*arguments)

        return call

    queue.listeners.append(harmless(display.on_change))
    if not sys.stdout.isatty():
        yield harmless(display.refresh)
        return
    with Live(display.frame(), console=Console(), auto_refresh=False) as display.live:
        yield harmless(display.refresh)
        display.live.update(display.frame(), refresh=True)
