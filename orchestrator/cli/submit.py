"""The commands that hand a launch to a cluster, and follow or stop it there."""

import math
import os
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from orchestrator.cli import options
from orchestrator.cli.output import complain, say
from orchestrator.cli.run import download
from orchestrator.errors import InputError
from orchestrator.launch.queue import check
from orchestrator.plan.reader import find_plan, read_plan
from orchestrator.plan.study import Study, seconds_of
from orchestrator.task.files import Origin, coming_from
from orchestrator.workspace.status import OpenStudy, any_failure, open_study
from orchestrator.workspace.workspace import Workspace

if TYPE_CHECKING:
    from orchestrator.cluster.submission import Submissions

Address = Annotated[
    str,
    typer.Option(
        "--address",
        envvar=["RAY_API_SERVER_ADDRESS", "RAY_ADDRESS"],
        metavar="ADDRESS",
        help="The cluster's dashboard, such as http://head:8265.",
    ),
]
LaunchId = Annotated[str, typer.Argument(metavar="ID", help="The id that `submit` printed.")]
HEAD_SECONDS = 3600
_PROGRESS_LINE = re.compile(r"\d\d:\d\d:\d\d \[")


def submit(
    plan: options.Plan,
    address: Address,
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    overrides: options.Overrides = None,
    where: options.Where = None,
    only: options.Only = None,
    force: options.Force = None,
    afresh: options.Afresh = False,
    partial: options.Partial = False,
    retry: options.Retry = False,
    tracking_uri: options.TrackingUri = None,
    wait: Annotated[bool, typer.Option("--follow", help="Stay to the end, and resubmit if the head restarts.")] = False,
) -> None:
    """Run a plan as a Ray Job, so that this machine can go away."""
    from orchestrator.cluster.submission import Submissions, write_bundle

    if not workspace.is_absolute():
        raise InputError("a submitted plan needs its workspace as an absolute path on the cluster; give --workspace.")
    with coming_from(Origin(submitting=True)):
        study = _checked(plan, workspace, overrides, where, [*(only or []), *(force or [])]).study
    arguments = _run_arguments(study, workspace, overrides, where, only, force, partial)
    first = ["--afresh"] * afresh + ["--retry"] * retry
    submissions = Submissions(address)
    with tempfile.TemporaryDirectory() as folder:
        environment = write_bundle(Path(folder), study, tracking_uri)
        launch = submissions.submit(study.plan.name, arguments + first, Path(folder), environment)
        say(f"Submitted as {launch}.")
        if wait:
            again = (study.plan.name, arguments, Path(folder), environment)
            _see_through(submissions, launch, address, lambda client: client.submit(*again))
    # Only the cluster can tell whether it is fit for the plan, so stay until work has begun.
    for line in submissions.lines(launch):
        say(line)
        if _PROGRESS_LINE.match(line):
            say(
                "It goes on without this machine. To watch or stop it: "
                f"orchestrator follow|stop {launch} --address {address}"
            )
            return
    raise typer.Exit(submissions.exit_code(launch) or 0)


def _see_through(submissions: "Submissions", launch: str, address: str, again: Callable[["Submissions"], str]) -> None:
    from orchestrator.cluster.submission import HeadLost, Submissions

    deadline = 0.0
    while True:
        try:
            _relay(submissions, launch)
        except HeadLost as error:
            complain(f"Waiting for the head: {error}")
            deadline, is_refused = time.monotonic() + HEAD_SECONDS, False
        except typer.Exit as ended:
            # A head that has just restarted lacks its nodes, and refuses the plan until they are back.
            if not (is_refused := ended.exit_code == 2 and time.monotonic() < deadline):
                raise
        while True:
            time.sleep(10)
            try:
                if not (submissions := Submissions(address)).has(launch) or is_refused:
                    say(f"Submitted again as {(launch := again(submissions))}.")
                break
            except InputError:
                if time.monotonic() > deadline:
                    raise


def _checked(
    plan: str, workspace: Path, overrides: options.Overrides, where: options.Where, steps: list[str]
) -> OpenStudy:
    read = read_plan(find_plan(plan), overrides or (), where or ())
    (loaded := open_study(read, Workspace(workspace), False, any_failure)).study.keys_of(steps)
    return loaded


def _run_arguments(study: Study, workspace: Path, *given: Any) -> list[str]:
    *lists, partial = given
    flags = zip(("--set", "--where", "--only", "--force"), lists, strict=True)
    repeated = [f"{flag}={value}" for flag, values in flags for value in values or []]
    return ["run", str(study.plan.path), f"--workspace={workspace}", *repeated, *["--partial"] * partial]


def slurm(
    plan: options.Plan,
    limit: Annotated[str, typer.Option("--time", metavar="TIME", help="Of one allocation, such as 90m or 12:00:00.")],
    nodes: Annotated[int, typer.Option(min=1, help="Nodes to use.")] = 1,
    gpus: Annotated[int, typer.Option(min=0, help="GPUs on each node.")] = 0,
    cpus: Annotated[int | None, typer.Option(min=1, help="CPUs on each node. By default 4, or 4 for each GPU.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="On each node, such as 64G.")] = None,
    partition: Annotated[str | None, typer.Option(metavar="NAME", help="Slurm's partition.")] = None,
    account: Annotated[str | None, typer.Option(metavar="NAME", help="The account to charge.")] = None,
    more: Annotated[
        list[str] | None, typer.Option("--sbatch", metavar="OPTION", help="As --sbatch=--qos=long.")
    ] = None,
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    overrides: options.Overrides = None,
    where: options.Where = None,
    only: options.Only = None,
    force: options.Force = None,
    afresh: options.Afresh = False,
    partial: options.Partial = False,
    retry: options.Retry = False,
    tracking_uri: options.TrackingUri = None,
) -> None:
    """Download what a plan needs, and queue it on Slurm. It requeues itself at the time limit until it is done."""
    from orchestrator.cluster.slurm import submit as queue

    minutes = _minutes(limit)
    if afresh and not force:
        raise InputError("--afresh goes with --force STEP; add that.")
    loaded = _checked(plan, workspace, overrides, where, [*(only or []), *(force or [])])
    study, root = loaded.study, loaded.workspace.root
    for job in study.jobs.values() if not (only or more) else ():
        if (job.resources.gpus or 0) > gpus and not loaded.statuses[job.key].result:
            raise job.error_in("resources", InputError(f"a node is to have {gpus} GPUs; raise --gpus."))
    download(loaded)
    check(study, loaded.statuses, [key for key, each in loaded.statuses.items() if not each.result])
    (logs := root / "slurm").mkdir(exist_ok=True)
    if tracking_uri:  # Not as an argument, which other users could read.
        os.environ["MLFLOW_TRACKING_URI"] = tracking_uri
    asked = {"job-name": study.plan.name, "nodes": nodes, "gres": gpus and f"gpu:{gpus}", "mem": memory}
    asked |= {"cpus-per-task": cpus or 4 * max(gpus, 1), "partition": partition, "account": account}
    arguments = _run_arguments(study, root, overrides, where, only, force, partial)
    arguments += ["--afresh"] * afresh + ["--retry"] * retry
    flags = [f"--{name}={each}" for name, each in asked.items() if each]
    number = queue(arguments, minutes, logs, flags + (more or []))
    say(f"Queued as job {number}. Its output goes to {logs / number}.log, and `scancel {number}` ends it.")


def _minutes(limit: str) -> int:
    if slurms := re.fullmatch(r"(?:(\d+)-)?(\d+):(\d\d):(\d\d)", limit):
        limit = "{}d{}h{}m{}s".format(*slurms.groups("0"))
    try:
        return math.ceil(seconds_of(limit) / 60)
    except InputError as error:
        raise InputError(f"--time: {error}") from None


def follow(launch: LaunchId, address: Address) -> None:
    """Show a submitted launch's progress until it ends, and exit as it did. Ctrl-C leaves it running."""
    from orchestrator.cluster.submission import Submissions

    _relay(Submissions(address), launch)


def stop(launch: LaunchId, address: Address) -> None:
    """Stop a submitted launch, once its trainings have saved. Submitting the plan again goes on from there."""
    from orchestrator.cluster.submission import Submissions

    submissions = Submissions(address)
    submissions.stop(launch)
    for line in list(submissions.lines(launch))[-5:]:
        say(line)


def _relay(submissions: "Submissions", launch: str) -> None:
    for line in submissions.lines(launch):
        say(line)
    raise typer.Exit(submissions.exit_code(launch) or 0)
