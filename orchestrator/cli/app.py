"""The command's entry point: its subcommands, and what becomes of errors."""

import errno
import io
import os
import sys
from gc import set_threshold
from importlib.metadata import entry_points
from typing import Annotated

import typer

from orchestrator.cli import describe, doctor, inspect, run, submit
from orchestrator.cli.output import complain
from orchestrator.errors import InputError, JobError
from orchestrator.launch.driver import INTERRUPTED
from orchestrator.task.files import Origin, coming_from
from orchestrator.task.registry import claim_packages
from orchestrator.version import VERSION
from orchestrator.worker.work import BUNDLE_KEY
from orchestrator.workspace.jobs import DISK_FULL

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (
    run.run,
    inspect.status,
    inspect.results,
    inspect.export,
    inspect.logs,
    inspect.ui,
    run.fetch,
    run.sync,
    submit.submit,
    submit.slurm,
    submit.follow,
    submit.stop,
    doctor.doctor,
    inspect.gc,
    describe.init,
    describe.tasks,
    describe.schema,
):
    app.command()(command)
claim_packages()
for entry in entry_points(group="orchestrator.commands"):
    app.command(entry.name)(inspect.on_a_result(entry.load()))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"orchestrator {VERSION}")
        raise typer.Exit


@app.callback()
def about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run experiments on memory in language models from one YAML plan. Start with: orchestrator run quickstart"""


def _origin() -> Origin:
    if BUNDLE_KEY not in os.environ:
        return Origin()
    from orchestrator.cluster.submission import open_bundle

    return open_bundle()


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    set_threshold(100_000)  # A large plan is many objects and no garbage.
    for name in ("stdin", "stdout", "stderr"):
        if getattr(sys, name) is None:  # It is closed, and the next file to be opened would get its number.
            os.set_inheritable(descriptor := os.open(os.devnull, os.O_RDWR), True)
            setattr(sys, name, os.fdopen(descriptor, "r" if name == "stdin" else "w"))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with coming_from(_origin()):
            app(prog_name="orchestrator")
    except (InputError, JobError) as error:
        complain(f"Error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        is_full, where = error.errno in (errno.ENOSPC, errno.EDQUOT), f"{error.filename}: " * bool(error.filename)
        complain(f"Error: {DISK_FULL.message}" if is_full else f"Error: {where}{error.strerror or error}.")
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
