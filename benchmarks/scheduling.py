"""Runs trivial jobs with MLflow on SQLite: our command, and Ray Tune with reused actors and its MLflow callback.

Each is timed as a whole process, until its last run is in MLflow.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

PLAN = "include: [square.py]\nsteps: {square: {task: square, params: {m: $m, n: $n}}}\n"
TASK = """
from orchestrator import Task

class Square(Task, name="square"):
    m: int
    n: int

    def run(self, context):
        context.log({"square": (100 * self.m + self.n) ** 2})
"""


def measure(folder: str, *arguments: str) -> tuple[float, float]:
    """The seconds that a Python process takes, and its peak megabytes."""
    began, peak = time.perf_counter(), 0
    process = psutil.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        with suppress(psutil.Error):
            peak = max(peak, process.memory_info().rss)
        time.sleep(0.05)
    if process.returncode:
        raise SystemExit(f"{arguments} ended with code {process.returncode}")
    return time.perf_counter() - began, peak / 1e6


def run(folder: str, jobs: int, first: int = 0) -> tuple[float, float]:
    Path(folder, "square.py").write_text(TASK)
    hundreds = list(range(first, first + jobs // 100))
    Path(folder, "plan.yaml").write_text(f"{PLAN}matrix: {{m: {hundreds}, n: {list(range(100))}}}")
    return measure(folder, "-m", "orchestrator", "run", "plan.yaml")


def ours(jobs: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        seconds, megabytes = run(folder, jobs)
        print(f"{jobs:,} jobs: {seconds:.1f} s ({1000 * seconds / jobs:.1f} ms a job), driver {megabytes:.0f} MB")
        status = min(measure(folder, "-m", "orchestrator", "status", "plan.yaml")[0] for _ in range(3))
        print("status {:.2f} s; 100 jobs changed {:.1f} s, driver {:.0f} MB".format(status, *run(folder, jobs, 1)))
    return seconds


def tune(jobs: int) -> None:
    from orchestrator.cluster.session import embedded
    from orchestrator.tracking.store import PRIVATE

    os.environ.update(PRIVATE)
    with embedded():
        from ray import tune
        from ray.air.integrations.mlflow import MLflowLoggerCallback

        def square(config: dict[str, Any]) -> dict[str, int]:
            return {"square": config["n"] ** 2}

        callback = MLflowLoggerCallback(f"sqlite:///{Path.cwd()}/mlflow.db", experiment_name="tune")
        results = tune.Tuner(
            square,
            param_space={"n": tune.grid_search(list(range(jobs)))},
            tune_config=tune.TuneConfig(reuse_actors=True),
            run_config=tune.RunConfig(storage_path=str(Path.cwd()), callbacks=[callback], verbose=0),
        ).fit()
        assert len(results) == jobs and not results.errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "case", choices=["tune", "growth", "tune-alone"], help="beside Tune, or with ten times the jobs"
    )
    parser.add_argument("--jobs", type=int, default=1000, help="a multiple of 100")
    arguments = parser.parse_args()
    if arguments.case == "tune-alone":
        tune(arguments.jobs)
        return
    seconds = ours(arguments.jobs)
    if arguments.case == "growth":
        print(f"Ten times the jobs take {ours(10 * arguments.jobs) / seconds:.1f} times as long.")
        return
    with tempfile.TemporaryDirectory() as folder:
        theirs = measure(folder, "-P", __file__, "tune-alone", f"--jobs={arguments.jobs}")[0]
    print(f"Ray Tune: {theirs:.1f} s; ratio {theirs / seconds:.2f}")


if __name__ == "__main__":
    main()
