"""Ranges, samples, choices, and studies that go on without their failed cells."""

import os
import re

import pytest

SEARCH = """
    matrix: {rate: [1, 2.9, 3.2], seed: [0, 1]}
    steps:
      fit: {task: toy.fit, params: {rate: $rate, seed: $seed}}
      best: {task: select, gather: all, params: {among: $fit, min: loss, over: seed}}
      use: {task: toy.use, params: {fit: $best}}
"""
WITH_REPORT = SEARCH + "      report: {task: report, gather: all, params: {results: $fit, over: seed, figures: []}}"


def axes(project, text):
    project.plan(text + "\nsteps: {n: {task: toy.numbers, params: {anything: [$a, $b]}}}")
    return [tuple(cell["axes"].values()) for cell in project.status()]


@pytest.mark.parametrize(
    ("written", "values"),
    [
        ("$range(1, 5)", [1, 2, 3, 4]),
        ("$range(0, 0.4, 0.1)", [0, 0.1, 0.2, 0.3]),
        ("$range(5, 0, -2)", [5, 3, 1]),
        ("$logspace(1e-4, 1e-2, 5)", [1e-4, 3.16e-4, 1e-3, 3.16e-3, 1e-2]),
        ("$logspace(16, $most, 4)", [16, 32, 64, 128]),
    ],
)
def test_ranges(project, written, values):
    assert [a for a, _ in axes(project, f"vars: {{most: 128}}\nmatrix:\n  a: {written}\n  b: [0]")] == values


@pytest.mark.parametrize(
    "written",
    ["$range(3, 3)", "$range(1, x)", "$range(1, 1e9)", "$logspace(0, 1, 3)", "$range(0, 1e999)", "$linspace(0, 1, 5)"],
)
def test_a_bad_range_is_placed(project, written):
    project.plan(f"matrix:\n  a: {written}\nsteps: {{n: {{task: toy.numbers}}}}")
    assert re.search("plan.yaml:2: (matrix.a: |.* is no range)", project.call("status", "plan.yaml", code=2))


def test_a_larger_sample_keeps_its_earlier_draws_even_of_a_huge_grid(project):
    grid = "matrix:\n  a: $range(0, 5000)\n  b: $range(0, 5000)\n"
    few, more, other = (
        set(axes(project, f"{grid}sample: {sample}")) for sample in ("{count: 3}", "{count: 7}", "{count: 3, seed: 1}")
    )
    assert (len(few), len(more)) == (3, 7) and few < more and few != other
    assert len(axes(project, "matrix: {a: [1, 2, 3, 4], b: [5, 6, 7]}\nsample: {count: 2, over: [a]}")) == 6


def test_a_new_axis_value_leaves_the_other_draws(project):
    before, after = (
        set(axes(project, f"matrix:\n  a: $range(0, {end})\n  b: [1, 2, 3]\nsample: {{count: 6}}")) for end in (7, 8)
    )
    assert {draw for draw in after if draw[0] < 7} <= before


def test_gc_keeps_what_follows_a_choice_that_is_open_again(project):
    project.plan(SEARCH)
    project.run()
    project.plan(SEARCH.replace("3.2", "3.2, 99"))
    project.run(code=1)
    assert "may yet choose an earlier winner" in project.call("gc", "--yes")
    project.run("--partial", code=1)
    assert project.done().count("use") == 1


def test_a_setting_does_not_win_on_its_one_seed_that_is_left(project):
    project.plan(SEARCH)
    project.write("break fit 2.9 1", "")
    project.run("--partial", code=1)
    assert project.table("best")["rate"].to_pylist() == [3.2, 1, 2.9]


def test_the_winner_stands_for_the_choice_and_a_worse_cell_changes_nothing_after_it(project):
    project.plan(SEARCH)
    assert "waits for the choice of best" in project.call("status", "plan.yaml")
    assert "Would run 8 of 8" in project.run("--dry-run")
    project.run()
    assert project.table("use").to_pylist() == [{"rate": 2.9, "seed": 0}]
    assert project.table("best")["rate"].to_pylist() == [2.9, 3.2, 1]
    before = len(project.done())
    assert "Finished 3 jobs" in project.run("--set", "rate=[1, 2.9, 3.2, 9]")
    assert project.done()[before:] == ["fit 9 0", "fit 9 1"]
    project.run("--set", "best.min=null", "--set", "best.max=speed")
    assert project.table("use", None, "best.min=null", "best.max=speed")["rate"].to_pylist() == [3.2]
    assert "did you mean 'loss'" in project.run("--set", "best.min=los", code=2)
    assert "Not needed: 0 folders" in project.call("gc")


def test_a_failure_blocks_until_partial_and_is_then_named_everywhere(project):
    project.plan(WITH_REPORT.replace("3.2", "99"))
    output = project.run(code=1)
    assert "add --partial" in output and "unless you add --retry" in output
    before = project.done()
    assert "Without fit rate=99 seed=0: it diverged." in project.run("--partial", code=1)
    assert project.done() == [*before, "use"]
    for step in ("best", "use", "report"):
        assert "Without fit rate=99 seed=1" in project.call("results", "plan.yaml", step)
    assert project.table("report", "missing")["why"].to_pylist() == ["it diverged."] * 2
    for page in ("report/report.html", "index.html"):
        assert "fit rate=99 seed=1" in (project.workspace / "results/plan" / page).read_text()
    project.run("--partial", "--retry", code=1)
    assert project.done()[len(before) + 1 :] == ["fit 99 0", "fit 99 1"]


def test_what_lacked_a_cell_is_redone_once_that_exists(project):
    project.plan(WITH_REPORT.replace("gather: all", "gather: all, partial: true"))
    broken = [project.write(f"break fit 2.9 {seed}", "") for seed in (0, 1)]
    project.run(code=1)
    assert project.table("use")["rate"].to_pylist() == [3.2]
    for path in broken:
        path.unlink()
    assert "Without" not in project.run()
    assert project.table("use")["rate"].to_pylist() == [2.9] and project.table("report").num_rows == 3
    assert "Missing cells" not in (project.workspace / "results/plan/report/report.html").read_text()


def test_a_running_job_without_progress_is_pointed_out(project):
    project.plan("steps: {sum: {task: toy.sum}}")
    project.interrupt("step 2")
    (status,) = project.load().statuses.values()
    with status.store.try_lock():
        assert "no progress" not in project.call("status", "plan.yaml")
        for path in (status.folder.started, status.folder.log):
            os.utime(path, (long_ago := path.stat().st_mtime - 3600, long_ago))
        assert "no progress for 60 min" in project.call("status", "plan.yaml")
