"""The commands that hand a launch to a cluster, and follow or stop it there."""

import re
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orchestrator.cli import options
from orchestrator.cli.output import say
from orchestrator.errors import InputError
from orchestrator.plan.reader import find_plan, read_plan
from orchestrator.task.files import Origin, coming_from
from orchestrator.workspace.status import any_failure, open_study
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
    wait: Annotated[bool, typer.Option("--follow", help="Show its progress until it ends.")] = False,
) -> None:
    """Run a plan as a Ray Job, so that this machine can go away."""
    from orchestrator.cluster.submission import Submissions, write_bundle

    if not workspace.is_absolute():
        raise InputError("a submitted plan needs its workspace as an absolute path on the cluster; give --workspace.")
    with coming_from(Origin(submitting=True)):
        study = open_study(
            read_plan(find_plan(plan), overrides or (), where or ()), Workspace(workspace), False, any_failure
        ).study
    study.keys_of([*(only or []), *(force or [])])
    arguments = ["run", str(study.plan.path), f"--workspace={workspace}"]
    arguments += [
        f"--{flag}" for flag, given in {"afresh": afresh, "partial": partial, "retry": retry}.items() if given
    ]
    for flag, values in {"--set": overrides, "--where": where, "--only": only, "--force": force}.items():
        arguments += [f"{flag}={value}" for value in values or []]
    submissions = Submissions(address)
    with tempfile.TemporaryDirectory() as folder:
        launch = submissions.submit(
            study.plan.name, arguments, Path(folder), write_bundle(Path(folder), study, tracking_uri)
        )
    say(f"Submitted as {launch}.")
    if wait:
        _relay(submissions, launch)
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
