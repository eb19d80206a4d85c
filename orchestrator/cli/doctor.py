"""The command that says what would stop a launch, on this machine or on a cluster."""

import tempfile
from pathlib import Path

import typer

from orchestrator.cli import options
from orchestrator.cli.output import print_rows, say
from orchestrator.errors import InputError
from orchestrator.tracking.store import Store
from orchestrator.worker.work import Environment, Finding, examine, library_versions
from orchestrator.workspace.workspace import Workspace


def doctor(
    workspace: options.WorkspaceFolder = options.DEFAULT_WORKSPACE,
    address: options.Address = None,
    tracking_uri: options.TrackingUri = None,
) -> None:
    """Say what would stop a launch: GPUs, versions, the workspace and its locks, the tracking store, free disk."""
    if address and "://" in address:
        _on_the_head(address, workspace, tracking_uri)
    opened, findings = Workspace(workspace), list[Finding]()
    try:
        with opened.in_use():
            findings += _machines(address, Environment(opened.lock, library_versions()))
            problem = (store := Store(opened, tracking_uri)).problem()
            findings.append(Finding("", "tracking store", not problem, problem or store.shown))
    except InputError as error:
        findings.append(Finding("", "launch", False, str(error)))
    rows = [[each.host, each.subject, "ok" if each.is_fine else "PROBLEM", each.text] for each in findings]
    print_rows(["machine", "check", "", ""], rows)
    if not all(each.is_fine for each in findings):
        raise typer.Exit(1)
    say("\nNothing was found that would stop a launch.")


def _machines(address: str | None, environment: Environment) -> list[Finding]:
    if address in (None, "local"):
        return examine(environment, None)
    from orchestrator.cluster.session import joined

    with joined(str(address)):
        from orchestrator.cluster.executor import examine_nodes

        return examine_nodes(environment)


def _on_the_head(address: str, workspace: Path, tracking_uri: str | None) -> None:
    from orchestrator.cluster.submission import Submissions, write_bundle

    if not workspace.is_absolute():
        raise InputError("the workspace has to be an absolute path on the cluster; give --workspace.")
    submissions = Submissions(address)
    with tempfile.TemporaryDirectory() as folder:
        environment = write_bundle(Path(folder), None, tracking_uri)
        launch = submissions.submit("doctor", ["doctor", f"--workspace={workspace}"], Path(folder), environment)
    for line in submissions.lines(launch):
        say(line)
    raise typer.Exit(submissions.exit_code(launch) or 0)
