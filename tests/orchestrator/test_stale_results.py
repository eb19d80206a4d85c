"""What is served is what a fresh run would give."""

import shutil
import sys
from pathlib import Path

import pytest

from orchestrator import run_task

HEADER = "from typing import Annotated, Any\nfrom orchestrator import *\n"


def own(project, fields, value, params="{}", version=", version=1", include="own.py", top=""):
    """Run a task of one's own that saves one value, and return that."""
    project.write(
        "own.py",
        f"{HEADER}{top}\nclass Own(Task, name='own'{version}):\n  {fields}\n"
        f"  def run(self, context):\n    print('ran')\n    context.save('t', [dict(value=repr({value}))])",
    )
    project.write("plan.yaml", f"include: [{include}]\nsteps: {{a: {{task: own, params: {params}}}}}")
    output = project.run(code=None)
    return project.table("a")["value"][0].as_py() if project.states() == ["done"] else output


@pytest.mark.parametrize("memo_is_lost", [False, True])
def test_a_changed_default_is_another_job(project, memo_is_lost):
    assert own(project, "n: int = 5", "self.n", "{n: 5}") == "5"
    first = project.result("a")
    if memo_is_lost:
        project.write("workspace/memo.json", "[")
    assert own(project, "n: int = 10", "self.n", "{n: 10}") == own(project, "n: int = 10", "self.n") == "10"
    assert own(project, "n: int = 10", "self.n", "{n: 5}") == "5"
    assert own(project, "n: int = 5; new: str = ''", "self.n") == "5"
    assert project.result("a") == first


def test_so_is_one_inside_another_parameter(project):
    for n in (5, 10):
        top = f"class Inner(Params):\n  n: int = {n}"
        assert own(project, "inner: Inner = Inner()", "self.inner.n", top=top) == str(n)


def test_a_result_is_not_served_under_another_launchs_assumptions(project):
    own(project, "n: int = 5", "self.n")
    project.write("workspace/memo.json", "{}")
    assert own(project, "n: int = 10", "self.n") == "10"


@pytest.mark.parametrize("annotation", ["Any", "int | float | bool"])
def test_one_and_true_are_different_values(project, annotation):
    found = [own(project, f"n: {annotation} = 1", "self.n", f"{{n: {n}}}") for n in ("1", "true", "1.0")]
    assert found == ["1", "True", "1.0"]


def test_a_float_whose_default_is_written_as_a_whole_number_is_one_value(project):
    own(project, "n: float = 1", "self.n")
    assert project.status("--set", "a.n=1")[0]["state"] == "done"


@pytest.mark.parametrize("default", ["File.of('data.txt')", "'data.txt'"])
def test_a_default_file_is_watched(project, default):
    for text in ("one", "other"):
        project.write("data.txt", text)
        assert own(project, f"data: File = {default}", "self.data.path.read_text()") == repr(text)


def test_a_file_with_another_ending_is_read_anew(project):
    for name in ("train.json", "train.jsonl", "other.JSON"):
        project.write(name, "{}")
    found = [
        own(project, "data: File", "self.data.path.name", f"{{data: {name}}}")
        for name in ("train.json", "train.jsonl", "other.JSON")
    ]
    assert found == ["'train.json'", "'train.jsonl'", "'train.json'"]


@pytest.mark.parametrize(
    ("edit", "restore"),
    [
        ("Path('ten.txt').write_text('99')", "Path('ten.txt').write_text('10')"),
        ("os.rename('ten.txt', 'away'); Path('ten.txt').write_text('99')", "os.rename('away', 'ten.txt')"),
    ],
)
def test_a_file_that_is_edited_and_restored_leaves_no_trace(project, edit, restore):
    """The edit is read, and undone before the job saves anything."""
    project.write("ten.txt", "10")
    project.at("edit", edit)
    project.at("restore", restore)
    project.plan("steps: {sum: {task: toy.sum, params: {source: ten.txt}}}")
    toys = project.folder / "toys.py"
    read = "total += int(self.source.path.read_text()) if self.source else 0"
    toys.write_text(
        toys.read_text().replace(read, f"step == 3 and work('edit'); {read}; step == 3 and work('restore')")
    )
    project.run()
    assert (project.table("sum")["total"][0].as_py(), project.done().count("step 2")) == (40, 1)


LOADING = {
    "sys.path": "(sys.path.insert(0, 'lib'), __import__('helper'))[1].n",
    "a file's spec": "util.spec_from_file_location('h', 'lib/helper.py').loader.exec_module(type(sys)('h'))",
    "runpy": "runpy.run_path('lib/helper.py')['n']",
}


@pytest.fixture
def imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield "import importlib, runpy, sys\nfrom importlib import util\n"
    sys.modules.pop("helper", None)


@pytest.mark.parametrize("way", LOADING)
def test_a_local_module_that_is_not_included_is_refused(project, imports, way):
    project.write("lib/helper.py", "n = 1")
    assert "helper.py, whose edits would go unnoticed" in own(project, "", LOADING[way], version="", top=imports)
    project.write("own.py", f"{HEADER}{imports}{LOADING[way]}\nclass Own(Task, name='own'): pass")
    assert "own.py:5 loads" in project.run(code=2)


def test_a_task_with_a_version_may_load_what_it_likes(project, imports):
    project.write("lib/helper.py", "n = 1")
    assert own(project, "", LOADING["runpy"], top=imports) == "1"


@pytest.mark.parametrize("name", ["'helper'", "'help' + 'er'"])
def test_an_included_module_is_watched_however_it_is_imported(project, imports, name):
    sys.path.insert(0, str(project.folder))
    for n in "12":
        project.write("helper.py", f"n = {n}")
        value = f"importlib.import_module({name}).n"
        assert own(project, "", value, version="", include="helper.py, own.py", top=imports) == n


def test_an_included_file_that_an_installed_module_would_shadow_is_refused(project):
    project.write("statistics.py", "def mean(values): return 0")
    project.write("own.py", "import statistics")
    project.write("plan.yaml", "include: [statistics.py, own.py]\nsteps: {a: {task: vignettes.build}}")
    assert "imports statistics, which is an installed module and not this file" in project.run("--dry-run", code=2)


OFFSETS = """
from typing import Annotated
from orchestrator import ShardedTask, Unkeyed
from toys import work

class Rows(ShardedTask, name="rows", version=1):
    size: Annotated[int, Unkeyed] = 34
    other: Annotated[int, Unkeyed] = 0

    def shards(self):
        return list(range({}))

    def run_shard(self, model, shard, context):
        work(f"shard {{(start := {}) // self.size}}")
        return {{"rows": {{"row": list(range(100))[start : start + self.size]}}}}
"""


@pytest.mark.parametrize(
    ("cut", "start"), [("0, 100, self.size", "shard"), ("-(-100 // self.size)", "shard * self.size")]
)
@pytest.mark.parametrize(("change", "times"), [("a.size=40", 2), ("a.other=1", 1)])
def test_shards_that_were_cut_by_another_size_are_not_used(project, cut, start, change, times):
    project.plan("")
    project.write("rows.py", OFFSETS.format(cut, start))
    project.write("plan.yaml", "include: [toys.py, rows.py]\nsteps: {a: {task: rows}}")
    project.interrupt("shard 1")
    project.run("--set", change)
    assert project.table("a")["row"].to_pylist() == list(range(100))
    assert project.done().count("shard 0") == times


def test_a_report_follows_the_order_of_its_axes(project):
    plan = """
    matrix: {{count: {}}}
    steps:
      numbers: {{task: toy.numbers, params: {{count: $count}}}}
      rows: {{task: toy.stack, params: {{parts: $numbers}}, gather: all}}
    """
    for counts, rows in [([1, 2], [1, 2, 2]), ([2, 1], [2, 2, 1]), ([1, 2], [1, 2, 2])]:
        project.plan(plan.format(counts))
        project.run()
        assert project.table("rows")["count"].to_pylist() == rows
    assert project.done() == ["numbers 1", "numbers 2", "stack", "stack"]


def test_the_examples_run_in_this_process(tmp_path, gpt2):
    from orchestrator.plan.reader import read_plan

    shutil.copytree(Path(__file__).parents[2] / "examples", tmp_path / "examples")
    find = read_plan(tmp_path / "examples/own_tasks.yaml").registry.find
    words = run_task(find("my.count")(text=Path(__file__)), tmp_path)
    pieces = run_task(find("my.pieces")(words=words, model=str(gpt2)), tmp_path)
    rows, fit = pieces.table("pieces").to_pylist(), run_task(find("my.fit")(pieces=pieces), tmp_path)
    slope = sum(row["letters"] * row["pieces"] for row in rows) / sum(row["letters"] ** 2 for row in rows)
    assert fit.table("fit")["slope"][0].as_py() == pytest.approx(slope, rel=1e-3)
