"""Runs a job's work in this process: for a launch, with its log and its errors caught, or directly."""

import errno
import faulthandler
import gc
import os
import pickle
import platform
import re
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from orchestrator.errors import InputError, JobError, Stopped
from orchestrator.storage import checksums_of, flush, share_equal_weights
from orchestrator.task.base import ShardedTask, Task, TrainingTask
from orchestrator.task.context import SYSTEM, Context, JobFolder, ModelCache
from orchestrator.task.files import FileTouched, FileWatch
from orchestrator.task.inputs import Input, files_of, gathers, missing_from, unpack
from orchestrator.task.keys import digest, fingerprint
from orchestrator.task.registry import claim_packages, load_source, version_of
from orchestrator.worker.shards import Shard, cut_shards, finish_shards, run_shard
from orchestrator.worker.work import Done, Environment, Interrupted, Lost, Outcome, Work, problem_with_node
from orchestrator.workspace.jobs import DISK_FULL, Failure
from orchestrator.workspace.provenance import without_secrets

USAGE_SECONDS = 30.0


@dataclass(frozen=True)
class Placement:
    """Where a worker finds itself."""

    node: str
    gpu_ids: tuple[str, ...] = ()
    gpus: tuple[int, ...] = ()
    """The same, as torch numbers them."""
    rank: int = 0
    workers: int = 1

    @property
    def gpu(self) -> int | None:
        return next(iter(self.gpus), None)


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


def _hardware(work: Work, placement: Placement) -> dict[str, Any]:
    found = {
        "host": platform.node(),
        "node": placement.node,
        "machine": platform.machine(),
        "threads": work.threads,
        "gpu_ids": list(placement.gpu_ids),
        "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
    }
    if placement.gpu is not None and (torch := sys.modules.get("torch")) and torch.cuda.is_available():
        found["gpu"] = torch.cuda.get_device_name(placement.gpu)
    return found


@contextmanager
def _logging_usage(work: Work, placement: Placement, context: Context) -> Iterator[None]:
    """Log this process's memory and its GPU's, whenever the attempt's age is a multiple of the interval."""
    ended = threading.Event()

    def sample() -> None:
        while not ended.wait(USAGE_SECONDS - (time.time() - work.started) % USAGE_SECONDS):
            with suppress(Exception):  # No failure to measure may stop the work.
                usage = {"memory_megabytes": psutil.Process().memory_info().rss / 1e6}
                if placement.gpu is not None and (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                    usage["gpu_memory_megabytes"] = torch.cuda.memory_reserved(placement.gpu) / 1e6
                    with suppress(ImportError):  # It needs NVML's bindings.
                        usage["gpu_utilization_percentage"] = torch.cuda.utilization(placement.gpu)
                context.log({SYSTEM + name: value for name, value in usage.items()}, round(time.time() - work.started))

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield
    finally:
        ended.set()


def failure_of(error: Exception) -> Failure:
    if isinstance(error, InputError | JobError):
        return Failure(
            message=without_secrets(str(error)),
            bad_input=isinstance(error, InputError),
            repeats=getattr(error, "repeats", False),
        )
    if any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT)):
        return DISK_FULL
    return Failure(message=f"{type(error).__name__}: {without_secrets(str(error)).strip().partition(chr(10))[0][:500]}")


LOST_A_PEER = Lost("a training worker lost contact with the others")
_checked: set[Path] = set()


def _load_code(environment: Environment) -> None:
    claim_packages()
    for source in environment.sources:
        load_source(source, environment.sources)


def failed_check(environment: Environment, checks: bytes) -> str | None:
    """What the first of these pickled checks that fails on this machine says."""
    _load_code(environment)
    try:
        for check in pickle.loads(checks):
            check()
    except InputError as error:
        return f"on {platform.node()}, {error}"
    return None


def perform(
    work: Work,
    placement: Placement,
    action: Callable[[Any, Context, FileWatch], Any],
    *,
    last: bool,
    models: ModelCache | None = None,
) -> Outcome:
    """Run one piece of a job; the `last` one leaves the result on disk. Never raises a task's error."""
    if work.environment.workspace_lock not in _checked:
        if problem := problem_with_node(work.environment):
            return Lost(problem.removesuffix("."), placement.node)
        _checked.add(work.environment.workspace_lock)
    gc.set_threshold(700, 10, 100)  # Full collections would take a tenth of the time in which torch is imported.
    os.environ.update(work.environment.secrets, RAYON_NUM_THREADS=str(work.threads))
    if torch := sys.modules.get("torch"):  # The process has served another job.
        torch.set_num_threads(work.threads)
    if not placement.gpu_ids:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Ray leaves every GPU visible to work that reserved none.
    try:
        with _logging_to(work.folder.log):
            try:
                with suppress(FileExistsError, FileNotFoundError), work.folder.started.open("x") as started:
                    started.write(placement.node)
                _load_code(work.environment)
                watch = FileWatch(files_of(task := unpack(work.task)))
                context = Context(
                    work.folder.root,
                    gpus=placement.gpus,
                    rank=placement.rank,
                    workers=placement.workers,
                    watch=watch,
                    models=models,
                    owns_process=True,
                    provenance=work.provenance,
                )
                try:
                    with _logging_usage(work, placement, context):
                        value = action(task, context, watch)
                finally:
                    watch.require_untouched()  # If not, that also explains any error.
                checksums = {}
                if last and placement.rank == 0:
                    if missing := missing_from(task) if gathers(task) else ():
                        context.save("missing", [{"cell": name, "why": why} for name, why in missing])
                    flush(output := work.folder.output)
                    checksums = checksums_of(output)
                    share_equal_weights(output, checksums, work.environment.workspace_lock.parents[1] / "weights")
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
        if placement.workers > 1 and _lost_a_peer(error):
            return LOST_A_PEER
        return failure_of(error)
    return Done(value, (_hardware(work, placement),), checksums)


def _lost_a_peer(error: Exception) -> bool:
    from torch.distributed import DistError

    # gloo raises a bare RuntimeError, which names its own source file.
    return isinstance(error, DistError) or (isinstance(error, RuntimeError) and "gloo" in str(error))


def run_rank(work: Work, placement: Placement) -> Outcome:
    """One rank of a training."""
    return perform(work, placement, lambda task, context, _: task.run(context), last=True)


def run_alone(work: Work, placement: Placement) -> Outcome:
    """A plain job, or a training of one worker."""
    return perform(work, placement, lambda task, context, _: _run_alone(task, context), last=True)


def _run_alone(task: Task | TrainingTask, context: Context) -> None:
    with _process_group() if isinstance(task, TrainingTask) else nullcontext():
        task.run(context)


class ShardWorker:
    """The body of an actor: it runs the three kinds of piece that a sharded job has."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._models = ModelCache()

    def cut(self, work: Work) -> Outcome:
        return perform(work, self._placement, lambda task, *_: cut_shards(task), last=False)

    def shard(self, work: Work, shard: Shard) -> Outcome:
        return perform(
            work,
            self._placement,
            lambda task, context, watch: run_shard(task, shard, work.folder, context, watch),
            last=False,
            models=self._models,
        )

    def finish(self, work: Work, names: list[str]) -> Outcome:
        return perform(
            work, self._placement, lambda task, context, _: finish_shards(task, names, work.folder, context), last=True
        )


def run_task(task: Task | ShardedTask | TrainingTask, folder: Path, *, gpu: int | None = None) -> Input:
    """Run a task under `folder`, resuming from what it saved there. The result can be another task's parameter."""
    key = digest([task.__task__.name, version_of(type(task)), fingerprint(task)])
    job = JobFolder(folder.resolve() / key)
    damage = job.pass_over_damage()
    if not job.latest_checkpoint():
        shutil.rmtree(job.output, ignore_errors=True)
    for each in (job.output, job.scratch):
        each.mkdir(parents=True, exist_ok=True)
    watch = FileWatch(files_of(task))
    context = Context(job.root, gpus=() if gpu is None else (gpu,), watch=watch)
    for sentence in damage:
        context.note(sentence)
    for check in (task.check, *task.node_checks()):
        check()
    if isinstance(task, ShardedTask):
        for shard in (shards := cut_shards(task)):
            run_shard(task, shard, job, context, watch)
        finish_shards(task, [shard.name for shard in shards], job, context)
    else:
        _run_alone(task, context)
    watch.require_untouched()
    return Input(key, task, location=job.output)


@contextmanager
def _process_group() -> Iterator[None]:
    """A group of one on loopback, so that a training can call `torch.distributed` as it does among several."""
    import torch.distributed as dist

    if dist.is_initialized():
        yield
        return
    interface = os.environ.get("GLOO_SOCKET_IFNAME")
    os.environ["GLOO_SOCKET_IFNAME"] = interface or ("lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    if interface is None:
        del os.environ["GLOO_SOCKET_IFNAME"]
    try:
        yield
    finally:
        dist.destroy_process_group()
