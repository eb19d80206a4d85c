"""A key changes with what decides the result, and with nothing else."""

import pytest

from orchestrator import InputError, Params
from orchestrator.task.inputs import leaves
from orchestrator.task.keys import fingerprint

PLAN = """
matrix:
  size: {small: {count: 2}, large: {count: 3}}
  exponent: [2, 3]
steps:
  numbers: {task: toy.numbers, params: {count: $size.count, source: start.txt}}
  powers: {task: toy.powers, params: {numbers: $numbers, exponent: $exponent}}
  total: {task: toy.total, params: {parts: $powers}, gather: all}
"""


@pytest.fixture
def new_jobs(project):
    """The names of the jobs that an edit adds."""
    project.write("start.txt", "1")
    project.plan(PLAN)
    with (loaded := project.load()).workspace.in_use():
        loaded.workspace.extend_memo(loaded.memo)
    before = set(loaded.study.jobs)
    return lambda: [job.name for key, job in project.load().study.jobs.items() if key not in before]


@pytest.mark.parametrize(
    "edits",
    [
        [("  numbers: {task", "  counted: {task"), ("$numbers", "$counted")],
        [("count: $size.count, source: start.txt", "source: start.txt, count: $size.count")],
        [("source:", "mode: up, shape: {rate: 1, width: null}, source:")],
        [("gather: all", "gather: [exponent, size], resources: {cpus: 2, memory: 1GB}")],
        [("matrix:", "name: another\nmatrix:")],
        [("start.txt", "moved/elsewhere.txt")],
    ],
    ids=["step name", "key order", "defaults", "resources", "plan name", "path"],
)
def test_edits_that_run_nothing(project, new_jobs, edits):
    project.write("moved/elsewhere.txt", "1")
    text = PLAN
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    project.plan(text)
    assert new_jobs() == []


def test_a_new_axis_value_adds_its_jobs_and_the_report(project, new_jobs):
    project.plan(PLAN.replace("[2, 3]", "[2, 3, 4]"))
    assert new_jobs() == ["powers size=small exponent=4", "powers size=large exponent=4", "total"]


def test_a_reordered_axis_changes_only_the_report(project, new_jobs):
    project.plan(PLAN.replace("[2, 3]", "[3, 2]"))
    assert new_jobs() == ["total"]


def test_a_renamed_axis_value_changes_only_the_report(project, new_jobs):
    project.plan(PLAN.replace("small", "little"))
    assert new_jobs() == ["total"]


def test_an_edited_file_changes_all_that_follows(project, new_jobs):
    project.write("start.txt", "2")
    assert len(new_jobs()) == 7


def test_a_task_of_ones_own_is_keyed_by_its_code_and_not_its_comments(project, new_jobs):
    toys = project.folder / "toys.py"
    toys.write_text(
        toys.read_text().replace("    count: int = 3", '    # How many.\n    count:   int = (3)\n    """Doc."""')
    )
    assert new_jobs() == []
    toys.write_text(toys.read_text().replace("shard**model", "shard**model + 1"))
    assert len(new_jobs()) == 7


def test_a_task_is_keyed_by_the_included_files_that_it_imports(project):
    def key(helper, other="x = 1", version=""):
        project.write("my_helper.py", helper)
        project.write("my_other.py", other)
        project.write(
            "tasks.py",
            f"from orchestrator import Task\nfrom my_helper import n\nclass A(Task, name='a'{version}):\n  def "
            "run(self, context): n",
        )
        project.write("own.yaml", "include: [my_helper.py, my_other.py, tasks.py]\nsteps: {a: {task: a}}")
        return next(iter(project.load(plan="own.yaml").study.jobs))

    assert key("n = 1") == key("n = 1  # one", other="x = 2") != key("n = 2")
    assert key("n = 1", version=", version=1") == key("n = 2", version=", version=1")
    with pytest.raises(InputError, match=r"my_helper\.py:2: ZeroDivisionError"):
        key("\nn = 1\n1 / 0")


def test_members_of_a_union_differ_even_at_their_defaults():
    class Adam(Params):
        beta: float = 0.9

    class Sgd(Params):
        momentum: float = 0.0

    class Own(Params):
        keys: list[Adam | Sgd]

    assert fingerprint(Own(keys=[Adam()])) != fingerprint(Own(keys=[Sgd()]))
    assert list(leaves(Own(keys=[Sgd()]))) == [("keys.0.momentum", 0.0)]
