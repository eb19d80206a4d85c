"""The worker's side of a job: its log, its environment, and what becomes of its errors."""

import errno
import faulthandler
import os
import pickle
import platform
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.checksums import checksums_of
from orchestrator.errors import InputError, JobError, Stopped
from orchestrator.scheduler.fitness import problem_with_node
from orchestrator.scheduler.work import Done, Interrupted, Lost, Outcome, Site, Work
from orchestrator.storage import flush
from orchestrator.task import shards, sources
from orchestrator.task.context import Context
from orchestrator.task.files import FileTouched, FileWatch
from orchestrator.task.keys import files_of
from orchestrator.task.packing import unpack
from orchestrator.task.registry import claim_packages
from orchestrator.workspace.records import DISK_FULL, Failure


@dataclass(frozen=True)
class Seat:
    """Where a worker finds itself."""

    node: str
    gpu_ids: tuple[str, ...] = ()
    gpu: int | None = None
    """The first of them, as torch numbers it."""
    rank: int = 0
    workers: int = 1


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    """By file descriptor, so that what compiled libraries print is kept too."""
    streams = {1: sys.stdout, 2: sys.stderr}
    originals = {number: os.dup(number) for number in streams}
    with path.open("ab") as log:
        for number, stream in streams.items():
            stream.flush()
            os.dup2(log.fileno(), number)
    faulthandler.enable(2)
    try:
        yield
    finally:
        for number, stream in streams.items():
            with suppress(OSError):
                stream.flush()
            os.dup2(originals[number], number)
            os.close(originals[number])


def crash_in(log: Path, start: int) -> tuple[str | None, int]:
    """What a log says, from an offset on, of a crash such as a segmentation fault; and the offset of its end."""
    try:
        with log.open("rb") as file:
            file.seek(max(start, log.stat().st_size - (1 << 16)))
            found = re.findall(r"Fatal Python error: (.+)", file.read().decode(errors="replace"))
            return found[0].lower() if found else None, file.tell()
    except OSError:
        return None, start


def _hardware(work: Work, seat: Seat) -> dict[str, Any]:
    found = {
        "host": platform.node(),
        "node": seat.node,
        "machine": platform.machine(),
        "threads": work.threads,
        "gpu_ids": list(seat.gpu_ids),
        "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }
    if seat.gpu is not None and (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        found["gpu"] = torch.cuda.get_device_name(seat.gpu)
    return found


def failure_of(error: Exception) -> Failure:
    if isinstance(error, InputError | JobError):
        return Failure(message=str(error), bad_input=isinstance(error, InputError))
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
        return DISK_FULL
    return Failure(message=f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:500]}")


LOST_A_PEER = Lost("a training worker lost contact with the others")
_checked: set[Path] = set()


def _load_code(site: Site) -> None:
    claim_packages()
    for source in site.sources:
        sources.load(source, site.sources)


def failed_check(site: Site, checks: bytes) -> str | None:
    """What the first of these pickled checks that fails on this machine says."""
    _load_code(site)
    try:
        for check in pickle.loads(checks):
            check()
    except InputError as error:
        return f"on {platform.node()}, {error}"
    return None


def perform(work: Work, seat: Seat, action: Callable[[Any, Context, FileWatch], Any], *, last: bool) -> Outcome:
    """Run one piece of a job; the `last` one leaves the result on disk. Never raises a task's error."""
    if work.site.workspace_lock not in _checked:
        if problem := problem_with_node(work.site):
            return Lost(problem.removesuffix("."), seat.node)
        _checked.add(work.site.workspace_lock)
    os.environ.update(work.site.secrets, RAYON_NUM_THREADS=str(work.threads))
    if not seat.gpu_ids:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves every GPU visible to work that reserved none.
    try:
        with _logging_to(work.folder.log):
            try:
                _load_code(work.site)
                watch = FileWatch(files_of(task := unpack(work.task)))
                context = Context(work.folder.root, gpu=seat.gpu, rank=seat.rank, workers=seat.workers, watch=watch)
                try:
                    value = action(task, context, watch)
                finally:
                    watch.require_untouched()  # If not, that also explains any error.
                checksums = {}
                if last and seat.rank == 0:
                    flush(work.folder.output)
                    checksums = checksums_of(work.folder.output)
            except Exception as error:
                with suppress(OSError):
                    print(
                        str(error)
                        if isinstance(error, InputError | JobError | FileTouched)
                        else traceback.format_exc(),
                        file=sys.stderr,
                    )
                raise
    except Stopped:
        return Interrupted()
    except FileTouched as error:
        return Lost(str(error))
    except SystemExit as error:
        return Failure(message=f"the task called sys.exit({error.code!r}); return or raise instead.")
    except Exception as error:
        if seat.workers > 1 and _lost_a_peer(error):
            return LOST_A_PEER
        return failure_of(error)
    return Done(value, (_hardware(work, seat),), checksums)


def _lost_a_peer(error: Exception) -> bool:
    from torch.distributed import DistError

    # gloo raises a bare RuntimeError, which names its own source file.
    return isinstance(error, DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))


def run_whole(work: Work, seat: Seat) -> Outcome:
    """A plain job, or one rank of a training."""
    return perform(work, seat, lambda task, context, _: task.run(context), last=True)


class ShardWorker:
    """The body of an actor: it runs the three kinds of piece that a sharded job has."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._runner = shards.ShardRunner()

    def cut(self, work: Work) -> Outcome:
        return perform(work, self._seat, lambda task, *_: shards.cut(task), last=False)

    def shard(self, work: Work, shard: shards.Shard) -> Outcome:
        return perform(
            work,
            self._seat,
            lambda task, context, watch: self._runner.run(task, shard, work.folder, context, watch),
            last=False,
        )

    def finish(self, work: Work, names: list[str]) -> Outcome:
        return perform(
            work, self._seat, lambda task, context, _: shards.finish(task, names, work.folder, context), last=True
        )
