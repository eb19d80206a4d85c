"""`vignettes.report` and its statistics."""

import csv
import math
import shutil
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pytest
from scipy import stats

from orchestrator import Gathered, InputError, Task, run_task
from tasks.analysis.base import figure_text
from tasks.analysis.charts import Chart
from tasks.analysis.declarations import FigureChoice
from tasks.analysis.figures import Figures
from tasks.analysis.report import Report as AnyReport
from tasks.analysis.vignette import MEASURES, compare, item_measures
from tasks.lm.perplexity import Perplexity
from tasks.vignettes.build import Build
from tasks.vignettes.nouns import read_pool
from tasks.vignettes.report import Report
from tasks.vignettes.score import Score

HOSTILE = "<script>$\\x$_"


def test_measures_of_an_item():
    measures = item_measures([20, 10, 10], [5, 1, 2])
    assert (measures["repeat_surprisal"], measures["repeat_loss_change"]) == (15, 80)
    assert item_measures([20], [5])["repeat_surprisal"] is None


class Rows(Task, name="test.rows"):
    rows: list[dict[str, Any]]

    def run(self, context):
        context.save("rows", self.rows)


def report(folder, cells, **params):
    """`cells` are pairs of axis values and rows."""
    inputs = [
        replace(run_task(Rows(rows=rows), folder), label=axes.pop("label", None), axes=axes) for axes, rows in cells
    ]
    return run_task(AnyReport.model_validate({"results": Gathered(tuple(inputs)), **params}), folder)


def drawn(result, number=1):
    with next(result.folder.glob(f"figures/{number}-*.csv")).open() as file:
        return list(csv.DictReader(file))


def test_any_table_is_contrasted_by_its_clusters_or_its_items(tmp_path):
    values = np.random.default_rng(0).normal(size=(2, 8, 3))
    rows = [
        {"group": "ab"[side], "subject": f"s{subject}", "item": subject * 3 + trial, "time": float(value)}
        for (side, subject, trial), value in np.ndenumerate(values)
    ]
    params = {"contrasts": [{"of": "group", "levels": ["b", "a"]}], "figures": []}
    for clusters, expected in [
        ("subject", stats.ttest_rel(*values.mean(2)[::-1])),
        (None, stats.ttest_rel(*values.reshape(2, -1)[::-1])),
    ]:
        result = report(tmp_path, [({}, rows)], clusters=clusters, **params)
        (row,) = result.table("contrasts").to_pylist()
        assert (row["low"], row["high"], row["p"]) == pytest.approx((*expected.confidence_interval(), expected.pvalue))
        assert result.table("summary")["time"].to_pylist() == pytest.approx(values.mean((1, 2)))
    with pytest.raises(InputError, match="names the group 'c'; choose from a, b"):
        report(tmp_path, [({}, rows)], contrasts=[{"of": "group", "levels": ["c", "a"]}])


def test_perplexities_get_their_intervals_on_the_log_scale(tmp_path):
    values = {"small": [120.0, 900.0, 400.0], "lost": [50.0, math.inf, 60.0]}
    cells = [
        ({"model": name, "seed": seed}, [{"perplexity": each}])
        for name in values
        for seed, each in enumerate(values[name])
    ]
    small, lost = report(tmp_path, cells, over="seed").table("summary").to_pylist()
    expected = np.exp(stats.ttest_1samp(np.log(values["small"]), 0).confidence_interval())
    assert (small["low"], small["high"], small["perplexity"]) == pytest.approx(
        (*expected, stats.gmean(values["small"]))
    )
    assert (lost["perplexity"], lost["low"], small["interval"]) == (math.inf, None, "over seed")


def test_no_head_is_left_out_and_the_baseline_is_in_every_figure_and_contrast(tmp_path):
    def rows(offset):
        return [{"item": item, "score": offset + item / 7 + item * offset / 99} for item in range(4)]

    cells = [({"label": "intact"}, rows(0))]
    cells += [({"label": "ablated", "layer": n // 3, "head": n % 3}, rows(n + 1)) for n in range(6)]
    figures = [{"x": "layer"}, {"x": "layer", "where": {"head": 2}, "format": "svg"}, {"x": "head", "y": "layer"}]
    result = report(tmp_path, cells, figures=figures, contrasts=[{"of": "label", "levels": ["ablated", "intact"]}])
    assert [len(drawn(result, number)) for number in (1, 2, 3)] == [7, 3, 7]
    assert [(row["head"], row["baseline"]) for row in drawn(result, 2)] == [
        ("2", ""),
        ("2", ""),
        ("", "label = intact"),
    ]
    picture = next(result.folder.glob("figures/2-*.svg")).read_text()
    assert "head = 2" in picture and ">intact<" in picture
    contrasts = result.table("contrasts").to_pydict()
    assert len(contrasts["p"]) == 6 and min(contrasts["p"]) == pytest.approx(6 * min(contrasts["p_uncorrected"]))


def test_a_figure_has_the_size_range_names_and_colours_that_it_is_given(tmp_path):
    def chart(series, **choice):
        rows = [{"x": x, "kind": kind, "y": 1.0} for kind in series for x in (1, 2)]
        return Chart(FigureChoice(x="x", color="kind", **choice), rows, "y")

    both, one = chart(["plain", "memory"]), chart(["memory"], names={"memory": "WM"}, y_range=[0, 5], width=3.3)
    figures = Figures([both, one], tmp_path)
    (plain, memory), (axes,) = figures.draw(both).axes[0].lines, (figure := figures.draw(one, 3.3)).axes
    assert memory.get_color() == axes.lines[0].get_color() != plain.get_color()
    assert plain.get_transform().transform((1, 1))[0] < memory.get_transform().transform((1, 1))[0]
    assert (axes.get_ylim(), figure.legends[0].texts[0].get_text()) == ((0, 5), "WM")
    assert b"/MediaBox [ 0 0 237.6 " in figures.save(one)[0].with_suffix(".pdf").read_bytes()


def test_a_model_without_recall_gets_100_for_novel_lists_in_a_part_of_the_design(tmp_path):
    """Each noun has a surprisal of its own, and those of the first sets are higher."""
    rows = Build(sets=6, rotations=1, set_sizes=[3], conditions=["novel"]).vignettes()
    assert sorted(row["second"] for row in rows) == sorted(row["first"] for row in rows)
    bits = {noun.word: 20 - number / 2 for number, nouns in enumerate(read_pool("arbitrary", 10)) for noun in nouns}
    items = [
        row | item_measures(*([bits[w] for w in row[side].split(", ")] for side in ("first", "second"))) for row in rows
    ]
    (summary,) = compare(items, [], MEASURES["repeat_surprisal"]).summary()
    assert summary["low"] < 100 < summary["high"] and summary["repeat_surprisal"] == pytest.approx(100, abs=1)


def test_a_report_over_seeds_and_designs(tiny_gpt2, tmp_path):
    vignettes = run_task(
        Build.model_validate({"sets": 6, "rotations": 1, "designs": [{"set_sizes": [3, 10]}, {"lengths": [4, 26]}]}),
        tmp_path,
    )
    scores = [
        run_task(
            Score.model_validate(
                {"model": tiny_gpt2, "vignettes": vignettes, "ablation": {"kind": "shuffle-qk", "seed": seed}}
            ),
            tmp_path,
        )
        for seed in (1, 2)
    ]
    cells = tuple(
        replace(score, axes={"model": model, "seed": seed})
        for model in ("plain", HOSTILE)
        for seed, score in enumerate(scores)
    )
    published = [{"where": {"set_size": 3}, "value": {"repeat": 4}}]
    result = run_task(
        Report.model_validate({"scores": Gathered(cells), "over": "seed", "published": published}), tmp_path
    )

    summary = result.table("summary").to_pylist()
    assert len(summary) == 2 * 3 * 3
    assert summary[0]["repeat_surprisal"] == pytest.approx(
        np.mean([score.table("summary")["repeat_surprisal"][0].as_py() for score in scores])
    )
    assert (summary[0]["n"], summary[0]["replicates"], summary[0]["interval"]) == (6, 2, "over noun sets and seed")
    assert [(row["set_size"], row["condition"]) for row in summary if row["published"]] == [(3, "repeat")] * 2

    figures = result.folder / "figures"
    assert sorted(path.suffix for path in figures.iterdir()) == [".csv"] * 4 + [".pdf"] * 4 + [".png"] * 4
    assert sorted(float(row["repeat_surprisal"]) for row in drawn(result, 2)) == sorted(
        row["repeat_surprisal"] for row in summary
    )
    page = (result.folder / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and page.count("src=") == page.count('src="data:') == 4
    for term in ("repeat", "permute", "novel", "length", "Repeat surprisal (%)"):
        assert f"<dt>{term}:</dt>" in page


def test_models_are_compared_on_the_same_items_and_no_figure_shows_another_model(tiny_gpt2, tmp_path):
    vignettes = run_task(Build(set_sizes=[3], sets=4, rotations=1), tmp_path)
    wheres = {"all": {}, "some": {"noun_set": [0, 1]}}
    scores = {
        name: run_task(Score.model_validate({"model": tiny_gpt2, "vignettes": vignettes, "where": where}), tmp_path)
        for name, where in wheres.items()
    }
    result = run_task(
        Report.model_validate({"scores": scores, "figures": [{"x": "position", "where": {"label": "typo"}}]}), tmp_path
    )
    assert result.table("summary")["n"].to_pylist() == [2] * 6
    assert "Not drawn" in (result.folder / "report.html").read_text() and not list(result.folder.glob("figures/*"))
    with pytest.raises(ValueError, match="a column 'n' of its own; rename that axis"):
        Report(scores=replace(scores["all"], axes={"n": 1}))


def test_vignettes_that_no_model_was_given_are_not_called_left_out(tiny_gpt2, tmp_path):
    vignettes = run_task(Build(set_sizes=[3], sets=4, rotations=1), tmp_path)
    score = run_task(Score(model=tiny_gpt2, vignettes=vignettes, where={"noun_set": [0, 1]}), tmp_path)
    assert run_task(Report(scores=Gathered((score,)), figures=[]), tmp_path).metrics()["items_left_out"] == {0: 0}


def test_perplexities_are_averaged_over_replicates(trainings, tmp_path):
    models = {seed: trainings.run("awd-lstm", seed=seed) for seed in (1, 2)}
    vignettes = run_task(Build(set_sizes=[2], lengths=[4]), tmp_path)
    scores, perplexities = (
        Gathered(tuple(replace(run_task(make(model), tmp_path), axes={"seed": seed}) for seed, model in models.items()))
        for make in (lambda model: Score(model=model, vignettes=vignettes), lambda model: Perplexity(model=model))
    )
    (row,) = (
        run_task(Report(scores=scores, perplexities=perplexities, over=["seed"], figures=[]), tmp_path)
        .table("perplexities")
        .to_pylist()
    )
    assert (row["perplexity"], row["replicates"]) == pytest.approx(
        (stats.gmean(perplexities.table("summary")["perplexity"].to_pylist()), 2)
    )


def test_whole_numbers_get_whole_ticks():
    rows = [{"epoch": epoch, "loss": 1 / epoch} for epoch in range(1, 21)]
    (axes,) = Figures([chart := Chart(FigureChoice(x="epoch"), rows, "loss")], Path()).draw(chart).axes
    assert all(tick.is_integer() for tick in axes.get_xticks())


def test_a_report_names_models_whose_weights_are_identical(tiny_gpt2, tmp_path):
    shutil.copytree(tiny_gpt2, tmp_path / "copy")
    (tmp_path / "copy/README.md").write_text("Step 0")
    vignettes = run_task(Build(set_sizes=[3], sets=2, rotations=1), tmp_path)
    models = {"final": {"model": tiny_gpt2}, "early": {"model": tmp_path / "copy"}}
    models["damaged"] = {"model": tiny_gpt2, "ablation": "shuffle-qk"}
    scores = {name: run_task(Score(vignettes=vignettes, **model), tmp_path) for name, model in models.items()}
    result = run_task(Report.model_validate({"scores": scores, "figures": []}), tmp_path)
    for path in (result.folder / "report.html", result.folder.parent / "notes.txt"):
        assert "weights are identical: label = final; label = early." in path.read_text()


def test_no_point_is_thinned_out_and_no_bar_looks_like_another(tmp_path):
    points = Chart(FigureChoice(x="word"), [{"word": f"w{n}", "y": 1.0} for n in range(40)], "y")
    bars = Chart(FigureChoice(x="x", kind="bar", color="m"), [{"x": 1, "m": f"m{n}", "y": 1.0} for n in range(9)], "y")
    figures = Figures([points, bars], tmp_path)
    assert figures.draw(points).axes[0].lines[0].get_markevery() == 1
    assert len({(bar.get_facecolor(), bar.get_hatch()) for bar in figures.draw(bars).axes[0].patches}) == 9


def noisy(**factors):
    generator = np.random.default_rng(0)
    return [
        dict(zip(factors, levels, strict=True)) | {"y": generator.normal()} for levels in product(*factors.values())
    ]


def test_rows_with_an_empty_cell_are_left_out_and_counted(tmp_path):
    rows = noisy(f=["lo", "hi", None], c="ab", item=range(4))
    result = report(tmp_path, [({}, rows)], by="f", contrasts=[{"of": "c", "levels": ["b", "a"]}], figures=[])
    assert result.table("contrasts")["f"].to_pylist() == ["lo", "hi"]
    assert "8 rows without a f" in (result.folder.parent / "notes.txt").read_text()


def test_rows_without_names_are_not_new_items_in_each_replicate(tmp_path):
    def interval(named):
        cells = [
            ({"seed": seed}, [{"y": row["y"] + seed / 99} | ({"item": row["item"]} if named else {}) for row in rows])
            for seed, rows in enumerate([noisy(item=range(10))] * 5)
        ]
        return report(tmp_path, cells, over="seed", figures=[]).table("summary").select(["low", "high"]).to_pylist()[0]

    assert interval(named=False) == pytest.approx(interval(named=True))


def test_an_axis_and_the_column_that_it_feeds_are_one_factor(tmp_path):
    cells = [({"size": size}, noisy(set_size=[size], item=range(size + 2))) for size in (3, 4, 5)]
    result = report(tmp_path, cells, by="set_size", contrasts=[{"of": "size", "levels": [5, 3]}])
    assert result.table("contrasts").num_rows == 1 and len(list(result.folder.glob("figures/*.csv"))) == 1
    assert "set_size" not in drawn(result)[0]


def test_shares_get_wilsons_interval_and_rows_that_are_alike_get_no_test(tmp_path):
    rows = [{"c": c, "item": item, "right": item < count} for c, count in [("a", 8), ("b", 0)] for item in range(8)]
    result = report(tmp_path, [({}, rows)], values="right", contrasts=[{"of": "c", "levels": ["a", "b"]}], figures=[])
    wilson = stats.binomtest(8, 8).proportion_ci(method="wilson")
    assert list(result.table("summary").select(["low", "high"]).to_pylist()[0].values()) == pytest.approx(wilson)
    assert result.table("contrasts").select(["p", "low"]).to_pylist() == [{"p": None, "low": None}]
    assert figure_text({"a": 0.9912, "low": 0.9891, "high": 0.9933}, "a") == "0.9912 [0.9891, 0.9933]"


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"log": "yy"}, "`log` names 'yy'"),
        ({"by": "tags"}, "holds lists or records"),
        ({"contrasts": [{"of": "p", "levels": [1, 2]}]}, "a column 'p' of its own"),
        ({"published": [{"value": {"yy": 1}}]}, "a figure for 'yy'"),
    ],
)
def test_what_a_report_cannot_use_is_refused(tmp_path, params, message):
    with pytest.raises(InputError, match=message):
        report(tmp_path, [({}, noisy(p=[1, 2], tags=[["a"]]))], **params)


def test_what_figures_name_is_grouped_by(tmp_path):
    figures = [{"x": "c", "y": "g"}, {"x": "c", "where": {"h": 1}, "y_range": [0, 9]}]
    result = report(tmp_path, [({}, noisy(c="ab", g="uv", h=[1, 2], item=range(3)))], figures=figures)
    assert [len(drawn(result, number)) for number in (1, 2)] == [8, 4]
    assert "values lie beyond the axis" in (result.folder / "report.html").read_text()


def test_scores_keep_their_conditions_and_sets_and_other_nouns_are_not_paired(tiny_gpt2, tmp_path):
    def score(pool):
        sets = [[noun.word for noun in nouns] for nouns in read_pool(pool, 10)[:6]]
        vignettes = run_task(Build(nouns=sets, set_sizes=[3], rotations=2), tmp_path)
        return run_task(Score(model=tiny_gpt2, vignettes=vignettes), tmp_path)

    scores = {pool: score(pool) for pool in ("arbitrary", "semantic")}
    items = run_task(AnyReport(results=scores["semantic"], table="items", figures=[]), tmp_path).table("summary")
    assert items["condition"].to_pylist() == ["repeat", "permute", "novel"]
    assert items["interval"][0].as_py() == "over the values of noun_set"
    contrasts = [{"of": "label", "levels": list(scores)}]
    figures = [{"x": "position", "where": {"position": [1, 2], "label": "semantic"}}]
    result = run_task(Report(scores=scores, contrasts=contrasts, figures=figures), tmp_path)
    assert not any(result.table("contrasts")["paired"].to_pylist())
    assert {row["position"] for row in drawn(result)} == {"1", "2"}
