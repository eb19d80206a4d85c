"""A damaged or odd file is noticed and named, and then redone or passed over, without a traceback."""

import json
import os
import random

import pytest

PLAN = """
steps:
  numbers: {task: toy.numbers, params: {count: 3}}
  powers: {task: toy.powers, params: {numbers: $numbers}}
  sum: {task: toy.sum, params: {numbers: $numbers}}
"""


@pytest.fixture(autouse=True)
def plan(project):
    project.plan(PLAN)


def flip(path, bit):
    """As a failing disk would, without a change to the file's time."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[bit // 8] ^= 1 << bit % 8
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_no_flipped_bit_is_served(project):
    project.run()
    table = project.result("numbers") / "numbers.parquet"
    for bit in random.Random(0).sample(range(8 * table.stat().st_size), 60):
        flip(table, bit)
        assert f"{table} is damaged" in project.call("results", "plan.yaml", "numbers", code=2)
        assert project.states()[0] == "pending"
        flip(table, bit)
        assert project.states() == ["done"] * 3


@pytest.mark.parametrize("damage", [lambda path: flip(path, 300), lambda path: path.write_bytes(b"")])
def test_a_damaged_table_is_redone_and_nothing_else(project, damage):
    project.run()
    before = project.done()
    damage(table := project.result("numbers") / "numbers.parquet")
    assert f"again, as {table} is damaged" in project.run()
    assert project.done() == [*before, "numbers 3"] and project.table("numbers")["n"].to_pylist() == [0, 1, 2]


def test_a_large_file_is_read_before_a_job_uses_it_but_not_by_status(project, monkeypatch):
    monkeypatch.setattr("orchestrator.workspace.jobs.LARGE_BYTES", 0)
    project.run("--only", "numbers")
    flip(project.result("numbers") / "unread.txt", 0)
    assert project.states()[0] == "done"
    assert "unread.txt is damaged" in project.run()


@pytest.mark.parametrize(("damaged", "again"), [(["3"], ["step 3"]), (["2", "3"], ["step 1", "step 2", "step 3"])])
def test_a_damaged_checkpoint_is_passed_over(project, damaged, again):
    project.interrupt("step 4", "--only", "sum")
    for step in damaged:
        flip(next(project.workspace.glob(f"jobs/*/*/checkpoints/*{step}/state")), 16)
    assert "checkpoints/000000000003/state was damaged" in project.run("--only", "sum")
    assert project.done()[4:] == [*again, "step 4"] and project.table("sum")["total"][0].as_py() == 12


def test_a_damaged_shard_is_done_again(project):
    project.interrupt("shard 2^2", "--only", "powers")
    next(project.workspace.glob("jobs/*/*/shards/000002*/powers.parquet")).write_bytes(b"PAR1")
    assert "powers.parquet was damaged" in project.run()
    assert [what for what in project.done() if "shard" in what] == ["shard 0^2", "shard 1^2", "shard 1^2", "shard 2^2"]


@pytest.mark.parametrize("garbage", [b"", b"\xff\x00{", b"[1]\n", b'{"step": "x"}\n'])
def test_no_damaged_record_ends_in_a_traceback(project, garbage):
    project.interrupt("step 3")
    for path in [*project.workspace.rglob("*.json*"), *project.workspace.rglob("notes.txt")]:
        whole = path.read_bytes()
        path.write_bytes(garbage)
        project.call("status", "plan.yaml")
        project.call("gc", code=None)
        path.write_bytes(whole)
    for path in [*project.workspace.rglob("*.json*"), *project.workspace.rglob("notes.txt")]:
        path.write_bytes(garbage)
    output = project.run()
    assert "manifest.json is damaged" in output and "attempt.json is damaged" in output
    assert project.table("sum")["total"][0].as_py() == 12


@pytest.mark.parametrize("leave", ["(folder / 'link').symlink_to('nowhere')", "(folder / 'caf\\udce9').touch()"])
def test_a_result_with_an_odd_file_is_done(project, leave):
    project.plan("steps: {numbers: {task: toy.numbers}}")
    project.at("numbers 3", f"folder = next(Path().glob('workspace/jobs/*/*/output')); {leave}")
    assert "Unpublished" not in project.run(mlflow=True)
    assert project.states() == ["done"] and "Nothing to do" in project.run()
    assert "Deleted 1 folder" in project.call("gc", "--forget", "plan", "--yes")
    assert not list(project.workspace.glob("jobs/*"))


VALUES = """
from typing import Any
from orchestrator import Input, Task

class Value(Task, name="value", version=1):
    value: Any = None
    before: Input | None = None

    def run(self, context):
        count = self.before.table("t")["x"][0].as_py() + 1 if self.before else self.value
        context.save("t", {"x": [float(count) if count in ("nan", "inf") else count]})
"""


@pytest.mark.parametrize(
    ("values", "column"),
    [
        ("[true, 0.5]", ["true", "0.5"]),
        ("[1, [2]]", ["1", "[2]"]),
        ("[1, 0.5]", [1, 0.5]),
        ("[9007199254740993, 0.5]", ["9007199254740993", "0.5"]),
        ("[nan, inf, 0.5]", [None, None, 0.5]),
    ],
)
def test_cells_whose_columns_differ_in_type_are_shown_and_written_as_json(project, values, column):
    project.write("values.py", VALUES)
    project.write(
        "plan.yaml",
        f"include: [values.py]\nmatrix: {{v: {values}}}\nsteps: {{a: {{task: value, params: {{value: $v}}}}}}",
    )
    project.run()
    project.call("results", "plan.yaml", "a", "--output", "a.jsonl")
    lines = (project.folder / "a.jsonl").read_text().splitlines()
    assert [json.loads(line, parse_constant=pytest.fail)["x"] for line in lines] == column


def test_a_long_chain_of_steps(project):
    project.write("values.py", VALUES)
    steps = "".join(f"  s{n}: {{task: value, params: {{before: $s{n - 1}}}}}\n" for n in range(1, 200))
    project.write("plan.yaml", f"include: [values.py]\nsteps:\n  s0: {{task: value, params: {{value: 0}}}}\n{steps}")
    project.run()
    assert project.table("s199")["x"].to_pylist() == [199]
