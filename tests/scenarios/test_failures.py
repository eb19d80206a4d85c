"""Jobs that raise, workers that die, and drivers that are killed or interrupted."""

import os
import signal

from tests.project import is_alive, wait_until

PLAN = """
steps:
  numbers: {task: toy.numbers, params: {count: 6}}
  powers: {task: toy.powers, params: {numbers: $numbers}, resources: {workers: 1}}
  total: {task: toy.total, params: {parts: $powers}}
"""


def waiting_at(project, running, what, times=1):
    """The process that has reached a gate."""
    return running.until(
        lambda: [process for note, process in project.journal() if note == f"waiting {what}"][times - 1 :]
    )[0]


def test_killing_an_actor_then_the_driver_then_ctrl_c_redoes_no_saved_shard(project):
    project.plan(PLAN)
    gates = [project.write(f"gate shard {n}^2", "") for n in (1, 3, 5)]
    running = project.start("run", "plan.yaml")
    os.kill(waiting_at(project, running, "shard 1^2"), signal.SIGKILL)
    gates[0].unlink()
    actor = waiting_at(project, running, "shard 3^2")
    assert [cell["state"] for cell in project.status()] == ["done", "running", "pending"]
    running.kill()
    wait_until(lambda: not any(is_alive(process) for process in running.seen if process.pid == actor))
    gates[1].unlink()
    assert project.status()[1]["reason"] == "last seen at 3 of 6 shards; resumes from 3 saved shards"

    running = project.start("run", "plan.yaml")
    waiting_at(project, running, "shard 5^2")
    processes = running.descendants()
    os.killpg(running.process.pid, signal.SIGINT)
    assert "Stopped with 2 jobs left" in running.finish(130)
    assert not [process for process in processes if is_alive(process)]
    gates[2].unlink()

    project.run(mlflow=True)
    assert [what for what in project.done() if what != "load 2"] == [
        "numbers 6",
        *(f"shard {n}^2" for n in range(6)),
        "total",
    ]
    assert project.table("powers").to_pydict() == {"n": [0, 1, 2, 3, 4, 5], "power": [0, 1, 4, 9, 16, 25]}
    assert {name: run.info.status for name, run in project.runs().items()} == dict.fromkeys(
        ["numbers", "powers", "total"], "FINISHED"
    )


def test_a_failed_job_blocks_only_what_depends_on_it(project):
    project.plan("""
        matrix: {count: [1, 2, 3]}
        steps:
          numbers: {task: toy.numbers, params: {count: $count}}
          powers: {task: toy.powers, params: {numbers: $numbers}}
          read: {task: toy.numbers, params: {count: 4, source: start.txt}}
    """)
    start = project.write("start.txt", "1")
    faults = [project.write(name, "") for name in ("break numbers 2", "crash numbers 3", "gate numbers 4")]
    running = project.start("run", "plan.yaml")
    waiting_at(project, running, "numbers 4")
    start.write_text("2")
    faults.pop().unlink()
    output = running.finish(1)
    assert "3 jobs failed, which kept 2 more from starting" in output and "Traceback" not in output
    assert "start.txt changed while the plan was running" in output
    assert "its process crashed: segmentation fault" in output and "memory" not in output
    assert project.done().count("crashed numbers 3") == 3
    cells = project.status()
    assert [cell["state"] for cell in cells] == ["done", "failed", "failed", "done", "pending", "pending", "pending"]
    assert cells[1]["reason"] == "ZeroDivisionError: broken numbers 2"
    assert 'raise ZeroDivisionError(f"broken {what}")' in project.cli("logs", "plan.yaml", "numbers")
    failed = project.runs()["numbers count=2"]
    assert failed.info.status == "FAILED"

    for fault in faults:
        fault.unlink()
    first = project.runs()["powers count=1"].info.run_id
    project.run("--force", "numbers", "--where", "count=1", mlflow=True)
    assert project.done().count("numbers 1") == project.done().count("shard 0^2") == 2
    assert project.runs()["powers count=1"].info.run_id != first
    project.run("--only", "numbers", mlflow=True)
    mended = project.runs()["numbers count=2"]
    assert (mended.info.run_id, mended.info.status) == (failed.info.run_id, "FINISHED")
    assert "orchestrator.error" not in mended.data.tags
    assert [cell["state"] for cell in project.status()][3:6] == ["done", "pending", "pending"]
