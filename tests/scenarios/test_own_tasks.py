"""The documented example of a user's own tasks, run by the documented batch script on a single CPU."""

import os
import signal
from pathlib import Path

import pytest

from tests.project import Running, is_alive
from tests.servers import BIN

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.long
def test_the_example_is_stopped_requeued_and_finished_on_one_cpu(project, gpt2):
    project.write("bin/scontrol", '#!/bin/sh\necho "$@" >> asked').chmod(0o755)
    environment = project.environment | {
        "SLURM_JOB_ID": "7",
        "SLURM_CPUS_PER_TASK": "1",
        "PATH": f"{project.folder}/bin:{BIN}:{os.environ['PATH']}",
    }
    plan = EXAMPLES / "own_tasks.yaml"

    def batch_job():
        return project.adopt(
            Running(
                ["bash", EXAMPLES / "slurm.sbatch", plan], project.folder, environment, project.folder / "slurm.log"
            )
        )

    running = batch_job()
    running.until(lambda: "started     pieces" in running.output)
    processes = running.descendants()
    os.kill(running.process.pid, signal.SIGUSR1)
    running.finish(75)
    assert not [process for process in processes if is_alive(process)]

    batch_job().finish()
    assert (project.folder / "asked").read_text() == "requeue 7\n"
    rows = project.table("pieces", plan=plan).to_pylist()
    slope = sum(row["letters"] * row["pieces"] for row in rows) / sum(row["letters"] ** 2 for row in rows)
    assert project.table("fit", plan=plan)["slope"][0].as_py() == pytest.approx(slope, rel=1e-3)
