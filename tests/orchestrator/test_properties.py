"""Seeded property tests of expansion and keys, against a definition that is short enough to check by eye."""

import itertools
import json
import tempfile
from contextlib import suppress
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import InputError
from orchestrator.plan.expansion import expand
from orchestrator.plan.reader import read_plan
from orchestrator.task.keys import fingerprint
from tests.project import TOY_TASKS
from tests.toy_tasks import Numbers

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)


def study_of(plan):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plan.yaml")
        path.write_text(plan if isinstance(plan, str) else json.dumps(plan | {"include": [str(TOY_TASKS)]}))
        return expand(read_plan(path))


@st.composite
def plans(draw):
    matrix = {name: list(range(draw(st.integers(2, 3)))) for name in "abc"}
    some_axes = st.lists(st.sampled_from("abc"), unique=True)
    # No rule matches the first value of every axis, so something is always left.
    rules = [
        {axis: draw(st.sampled_from(matrix[axis][1:])) for axis in axes}
        for axes in draw(st.lists(some_axes.filter(bool), max_size=3))
    ]
    steps, axes_of = {}, {}
    for name in ("s", "t", "u", "v"):
        reads, inputs = draw(some_axes), draw(st.lists(st.sampled_from(list(steps)), unique=True)) if steps else []
        gather = [axis for axis in draw(some_axes) if axis not in reads]
        anything = {each: f"${each}" for each in [*reads, *inputs]} | {"id": len(steps)}
        steps[name] = {"task": "toy.numbers", "params": {"anything": anything}, "gather": gather}
        axes_of[name] = sorted({*reads, *(axis for each in inputs for axis in axes_of[each])} - set(gather))
    return {"matrix": matrix, "exclude": rules, "steps": steps}, axes_of


@seeded
@given(plans())
def test_cells_are_the_filtered_product_seen_through_a_steps_axes(case):
    plan, axes_of = case
    study = study_of(plan)
    rows = [dict(zip("abc", row, strict=True)) for row in itertools.product(*plan["matrix"].values())]
    rows = [row for row in rows if not any(rule.items() <= row.items() for rule in plan["exclude"])]

    def seen(step, rows):
        return sorted({tuple(row[axis] for axis in axes_of[step]) for row in rows})

    for step, cells in study.steps.items():
        assert [tuple(cell.axes.values()) for cell in cells] == seen(step, rows)
        for cell in cells:
            inputs = [each for each in plan["steps"][step]["params"]["anything"] if each in axes_of]
            own = [row for row in rows if cell.axes.items() <= row.items()]
            expected = {
                other.key
                for each in inputs
                for other in study.steps[each]
                if tuple(other.axes.values()) in seen(each, own)
            }
            assert set(study.jobs[cell.key].inputs) == expected


@seeded
@given(plans(), st.randoms(use_true_random=False))
def test_keys_ignore_order_and_step_names(case, generator):
    def shuffled(value):
        if isinstance(value, dict):
            return {name: shuffled(value[name]) for name in generator.sample(list(value), len(value))}
        return [shuffled(each) for each in generator.sample(value, len(value))] if isinstance(value, list) else value

    other = json.loads(json.dumps(shuffled(case[0])).replace('"$s"', '"$first"'))
    other["steps"]["first"] = other["steps"].pop("s")
    assert set(study_of(other).jobs) == set(study_of(case[0]).jobs)


values = st.recursive(
    st.booleans() | st.integers(0, 2) | st.sampled_from(["", "0", "a"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)


@seeded
@given(values, values)
def test_different_parameters_have_different_keys(one, other):
    same = json.dumps(one, sort_keys=True) == json.dumps(other, sort_keys=True)
    assert (fingerprint(Numbers(anything=one)) == fingerprint(Numbers(anything=other))) == same


FRAGMENTS = [
    *"{}[]:,-$&*#'\"\n\t ",
    ": ",
    "\n  ",
    "steps",
    "vars",
    "matrix",
    "exclude",
    "task",
    "params",
    "gather",
    "a",
    "1",
    "null",
    "<<",
    "${a}",
    "vignettes.build",
]


@settings(seeded, max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=8), st.integers(0, 120))
def test_a_damaged_plan_is_read_or_refused_but_never_crashes(fragments, at):
    plan = "vars: {a: 3}\nmatrix: {b: [3, 5]}\nexclude: [{b: 5}]\nsteps:\n"
    plan += "  s: {task: vignettes.build, params: {set_sizes: [$a, $b]}}\n"
    with suppress(InputError):
        assert study_of(plan[:at] + "".join(fragments) + plan[at:]).jobs
