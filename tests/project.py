"""A user's folder in a test: its files, the real command, and what that leaves behind."""

import io
import json
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

import psutil
import pytest

TOY_TASKS = Path(__file__).parent / "toy_tasks.py"
PATIENCE_SECONDS = 300
STOPPING = (signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1)


def wait_until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def kill_all(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


class Running:
    """The command, started in the background."""

    def __init__(self, arguments, folder, environment, log):
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                arguments, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT, start_new_session=True
            )
        self.seen = {psutil.Process(self.process.pid)}

    @property
    def output(self):
        return self.log.read_text()

    def descendants(self):
        """All processes that it has been seen to start, and itself."""
        for process in list(self.seen):
            with suppress(psutil.NoSuchProcess):
                self.seen.update(process.children())
        with suppress(psutil.NoSuchProcess):
            self.seen.update(psutil.Process(self.process.pid).children(recursive=True))
        return self.seen

    def until(self, condition):
        def check():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, self.output
            return result

        return wait_until(check)

    def workers_of(self, folder):
        """The processes that write to the log of an attempt in this job's folder."""
        found = []
        for process in self.descendants():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/fd/1").readlink().is_relative_to(folder):
                    found.append(process)
        return found

    def kill(self):
        """`kill -9` on the driver alone."""
        self.descendants()
        self.process.kill()
        self.process.wait()

    def finish(self, code=0):
        assert self.process.wait(PATIENCE_SECONDS) == code, self.output
        return self.output


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.workspace = folder / "workspace"
        self.environment = dict(os.environ)
        self.prefix = []
        """What runs the command on another host."""
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for running in self._started:
            kill_all(running.descendants() if running.process.poll() is None else running.seen)
            running.process.wait()

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def plan(self, text, name="plan.yaml"):
        """Write a plan that can use the toy tasks."""
        self.write(
            "toys.py", TOY_TASKS.read_text().replace("JOURNAL = Path()", f"JOURNAL = Path({str(self.folder)!r})")
        )
        return self.write(name, textwrap.dedent(text).strip("\n") + "\ninclude: [toys.py]\n")

    def start(self, *arguments):
        log = self.folder / f".command-{len(self._started)}.log"
        command = [*self.prefix, sys.executable, "-m", "orchestrator", *map(str, arguments)]
        return self.adopt(Running(command, self.folder, self.environment, log))

    def adopt(self, running):
        """Have its processes end with the test."""
        self._started.append(running)
        return running

    def cli(self, *arguments, code=0):
        return self.start(*arguments).finish(code)

    def call(self, *arguments, code=0, mlflow=False):
        """The command in this process, with its work in this process too. With `code=None`, any exit code will do."""
        from orchestrator.cli import app, run
        from orchestrator.cluster import session
        from tests.executor import connect

        output, handlers = io.StringIO(), {number: signal.getsignal(number) for number in STOPPING}
        with pytest.MonkeyPatch.context() as patch, redirect_stdout(output), redirect_stderr(output):
            patch.chdir(self.folder)
            patch.setattr(sys, "argv", ["orchestrator", *map(str, arguments)])
            patch.setattr(session, "connect", connect)
            if not mlflow:
                patch.setattr(run, "Store", lambda *_: None)
            try:
                with pytest.raises(SystemExit) as ended:
                    app.main()
            finally:
                for number, handler in handlers.items():
                    signal.signal(number, handler)
        assert code is None or ended.value.code == code, output.getvalue()
        return output.getvalue()

    def run(self, *arguments, **options):
        return self.call("run", "plan.yaml", *arguments, **options)

    def at(self, what, code):
        """Have a toy task run this code, once, just before it does `what`."""
        return self.write(f"at {what}", code)

    def interrupt(self, what, *arguments, **options):
        """Run the plan until a toy task is about to do `what`."""
        self.at(what, "raise KeyboardInterrupt")
        return self.run(*arguments, code=130, **options)

    def result(self, step):
        """The folder of a step's first cell."""
        return Path(next(cell["folder"] for cell in self.status() if cell["step"] == step))

    def states(self):
        return [cell["state"] for cell in self.status()]

    def load(self, *overrides, plan="plan.yaml", where=()):
        from orchestrator.workspace.status import load

        path = self.folder / plan
        return load(str(path) if path.exists() else plan, self.workspace, overrides, where)

    def status(self, *arguments, plan="plan.yaml"):
        return json.loads(self.call("status", plan, "--json", *arguments))

    def table(self, step, name=None, *overrides, plan="plan.yaml"):
        from orchestrator.results import results_of

        loaded = self.load(*overrides, plan=plan)
        found = results_of(loaded.study, loaded.statuses, step)
        assert not found.missing
        return found.table(name)

    def journal(self):
        """What the toy tasks have done, as (what, process id)."""
        path = self.folder / "journal.txt"
        lines = path.read_text().splitlines() if path.exists() else []
        return [(line.rpartition(" ")[0], int(line.rpartition(" ")[2])) for line in lines]

    def done(self):
        return [what for what, _ in self.journal() if not what.startswith("waiting")]

    def client(self, uri=None):
        from mlflow import MlflowClient

        return MlflowClient(uri or f"sqlite:///{self.workspace}/mlflow/mlflow.db")

    def runs(self, experiment="plan", uri=None):
        """The experiment's live runs by name, having checked that no job has two."""
        client = self.client(uri)
        runs = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
        assert len({run.data.tags["orchestrator.key"] for run in runs}) == len(runs)
        return {run.data.tags.get("orchestrator.cell", run.info.run_name): run for run in reversed(runs)}
