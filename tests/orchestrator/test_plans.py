"""Expanding plans into cells and jobs."""

import pytest

from orchestrator import InputError

DEPTH = """
vars: {count: 4}
matrix:
  size:
    shallow: {width: 1, rate: 0.5}
    deep: {width: 12, rate: 1e-4}
  seed: [1, 2, 3]
exclude:
  - {size: deep, seed: 3}
steps:
  base: {task: toy.numbers, params: {count: $count}}
  sized: {task: toy.numbers, params: {shape: $size, count: $seed}}
  powers: {task: toy.powers, params: {numbers: $sized}}
  by_size: {task: toy.total, params: {parts: $powers, title: "about ${size}"}, gather: [seed]}
  total: {task: toy.total, params: {parts: $powers}, gather: all}
"""


def tasks(study, step):
    return [study.jobs[cell.key].task for cell in study.steps[step]]


def test_a_step_expands_over_just_the_axes_that_it_reads(project):
    project.plan(DEPTH)
    study = project.load().study
    assert {step: len(cells) for step, cells in study.steps.items()} == {
        "base": 1,
        "sized": 5,
        "powers": 5,
        "by_size": 2,
        "total": 1,
    }
    assert [cell.axes for cell in study.steps["by_size"]] == [{"size": "shallow"}, {"size": "deep"}]
    assert tasks(study, "sized")[-1].shape.rate == 1e-4


def test_gather_gives_the_matching_cells_with_their_axis_values(project):
    project.plan(DEPTH)
    deep = tasks(project.load().study, "by_size")[1]
    assert deep.title == "about deep"
    assert deep.parts.coordinates() == [{"seed": 1}, {"seed": 2}]
    assert [cell.params.numbers.params.shape.width for cell in deep.parts] == [12, 12]


def test_steps_with_different_axes_are_gathered_under_labels(project):
    project.plan(DEPTH + "  both: {task: toy.total, params: {parts: {one: $base, many: $by_size}}, gather: all}")
    assert tasks(project.load().study, "both")[0].parts.coordinates() == [
        {"label": "one"},
        {"label": "many", "size": "shallow"},
        {"label": "many", "size": "deep"},
    ]


def test_cells_with_equal_keys_share_a_job(project):
    project.plan("""
        matrix: {row: {a: {count: 1}, b: {count: 1}, c: {count: null}}}
        steps:
          one: {task: toy.numbers, params: {count: $row.count}}
          other: {task: toy.numbers}
    """)
    study = project.load().study
    assert [[cell.name for cell in job.cells] for job in study.jobs.values()] == [
        ["one row=a", "one row=b"],
        ["one row=c", "other"],
    ]


@pytest.mark.parametrize(
    ("written", "value"),
    [
        ("no", "no"),
        ("on", "on"),
        ("007", "007"),
        ("2024-01-02", "2024-01-02"),
        ("1e-4", 1e-4),
        ("'12'", "12"),
        ("true", True),
        ("costs $5", "costs $5"),
        ("a $n b", "a $n b"),
        ("$n", 7),
        ("${n}", 7),
        ("${n}th", "7th"),
        ("$$n", "$n"),
        ("$${n}", "${n}"),
        ("$dollars", "$n"),
        ("[$n, {a: $m}]", [7, {"a": [7]}]),
    ],
)
def test_values(project, written, value):
    project.plan(
        f"vars: {{n: 7, m: [$n], dollars: $$n}}\nsteps:\n  a:\n    task: toy.numbers\n    params:\n      anything: "
        f"{written}"
    )
    found = tasks(project.load().study, "a")[0].anything
    assert found == value and isinstance(found, type(value))


def test_set_reaches_variables_axes_and_parameters(project):
    project.plan(DEPTH)
    study = project.load("count=9", "seed=[1]", "size=deep", "sized.shape.width=64", "base.resources.cpus=2").study
    assert tasks(study, "base")[0].count == 9
    assert study.jobs[study.steps["base"][0].key].resources.cpus == 2
    assert [cell.axes for cell in study.steps["sized"]] == [{"size": "deep", "seed": 1}]
    assert dict(tasks(study, "sized")[0].shape) == {"width": 64, "rate": 1e-4}


def test_setting_a_parameter_frees_its_step_from_the_axis(project):
    project.plan(DEPTH)
    assert [cell.axes for cell in project.load("sized.count=1").study.steps["sized"]] == [
        {"size": "shallow"},
        {"size": "deep"},
    ]


def test_where_filters_the_product(project):
    project.plan(DEPTH)
    study = project.load(where=["seed=3"]).study
    assert [cell.name for cell in study.steps["powers"]] == ["powers size=shallow seed=3"]
    assert len(project.load(where=["seed=1", "seed=2"]).study.steps["powers"]) == 4


def test_paths_start_at_the_plan_and_those_in_set_at_the_current_folder(project):
    project.write("sub/n.txt", "1")
    project.write("n.txt", "2")
    project.plan("")
    project.write(
        "sub/plan.yaml",
        "include: [../toys.py]\nvars: {dir: .}\nsteps: {a: {task: toy.numbers, params: {source: '${dir}/n.txt'}}}",
    )
    for overrides, content in [((), "1"), (("dir=.",), "2"), (("a.source=n.txt",), "2")]:
        assert tasks(project.load(*overrides, plan="sub/plan.yaml").study, "a")[0].source.path.read_text() == content


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "{count: $count}",
            "{cuont: $count}",
            "plan.yaml:10: steps.base.params.cuont: unknown key; did you mean 'count'?",
        ),
        ("width: 12", "widht: 12", "plan.yaml:5: steps.sized.params.shape.widht: unknown key; did you mean 'width'?"),
        ("count: 4", "count: four", "plan.yaml:1: steps.base.params.count: expected a whole number, got 'four'."),
        ("{count: $count}", "{count: count}", "got 'count'. For the plan's own count, write $count."),
        ("{count: $count}", "{mode: upp}", "plan.yaml:10: steps.base.params.mode: expected 'up' or 'down', got 'upp'."),
        ("$count}", "$cont}", "plan.yaml:10: steps.base.params.count: unknown name $cont; did you mean 'count'?"),
        ("shape: $size,", "anything: $size.rat,", "has no field 'rat'; did you mean 'rate'?"),
        ("{count: $count}", "{source: toy.py}", "toy.py does not exist; did you mean 'toys.py'?"),
        (
            "toy.powers",
            "toy.power",
            "plan.yaml:12: steps.powers.task: unknown task 'toy.power'; did you mean 'toy.powers'?",
        ),
        ("{numbers: $sized}", "{}", "plan.yaml:12: steps.powers.params.numbers: this is required; add it."),
        ("{numbers: $sized}", "{numbers: sized}", "steps.powers.params.numbers: expected a step, written as $name."),
        ("{numbers: $sized}", "{numbers: $total}", "steps form a cycle"),
        (
            "gather: [seed]",
            "gather: [sed]",
            "plan.yaml:13: steps.by_size.gather: unknown axis 'sed'; did you mean 'seed'?",
        ),
        ("gather: [seed]", "gather: [size]", "the step gathers size, so it has no single value here"),
        ("seed: 3}", "seed: 4}", "plan.yaml:8: exclude.seed: seed has no value 4; choose from 1, 2, 3."),
        ("[1, 2, 3]", "[1, 3, 3]", "plan.yaml:6: matrix.seed: the value 3 is there twice"),
        ("  total:", "  base:", "plan.yaml:14: base: this key is also at "),
        ("  total:", "  seed:", "plan.yaml:14: steps.seed: this name is already used under matrix"),
        ("exclude:", "exlude:", "plan.yaml:7: exlude: unknown key; did you mean 'exclude'?"),
        ("gather: all", "resources: {gpu: 1}", "steps.total.resources.gpu: unknown key; did you mean 'gpus'?"),
        ("gather: all", "resources: {memory: 8}", "steps.total.resources.memory: expected a size with its unit"),
        ("{count: 4}", "{count: $a, a: $count}", "variables form a cycle (count → a → count)"),
        ("  seed: [", "\tseed: [", "plan.yaml:6: not valid YAML"),
        ("count: 4", "count: !!python/object/apply:os.getpid []", "plans have no YAML tags"),
    ],
)
def test_errors_give_the_place_and_the_fix(project, old, new, message):
    project.plan(DEPTH.replace(old, new, 1))
    with pytest.raises(InputError) as error:
        project.load()
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("cuont=1", "--set cuont=1: 'cuont' is not a variable, an axis or a step; did you mean 'count'?"),
        ("count=many", "--set count=many: steps.base.params.count: expected a whole number"),
        (
            "size=dep",
            "size has no value dep; did you mean 'deep'? For other values, write --set 'size={LABEL: VALUE}'.",
        ),
        ("count", "--set count: expected NAME=VALUE."),
    ],
)
def test_errors_in_overrides_name_the_option(project, override, message):
    project.plan(DEPTH)
    with pytest.raises(InputError) as error:
        project.load(override)
    assert message in str(error.value)


def bomb(reference, anchor):
    levels = "".join(f"  v{n}: {anchor.format(n)}[{', '.join([reference.format(n - 1)] * 10)}]\n" for n in range(1, 12))
    return f"vars:\n  v0: {anchor.format(0)}1\n{levels}steps: {{a: {{task: toy.numbers}}}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (bomb("*a{}", "&a{} "), "more than 200,000 values"),
        (bomb("$v{}", ""), "more than 200,000 values"),
        ("vars: " + "[" * 1000 + "]" * 1000, "nested more than 32 levels"),
        ("# " + "x" * (1 << 20), "larger than 1 MiB"),
        (
            f"matrix: {{a: &n {list(range(100))}, b: *n, c: *n}}\nsteps: "
            f"{{s: {{task: toy.numbers, params: {{anything: [$a, $b, $c]}}}}}}",
            "1,000,000 combinations",
        ),
    ],
    ids=["aliases", "variables", "nesting", "size", "cells"],
)
def test_limits(project, text, message):
    project.plan(text)
    with pytest.raises(InputError, match=message):
        project.load()


def test_set_chooses_among_named_values_that_stand_in_a_variable(project):
    project.plan(
        "vars: {sizes: {small: 1, big: 9}}\nmatrix: {size: $sizes}\nsteps: {a: {task: toy.numbers, params: {count: "
        "$size}}}"
    )
    assert [task.count for task in tasks(project.load("size=big").study, "a")] == [9]
