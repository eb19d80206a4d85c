"""`vignettes.report` and its statistics."""

import csv
import shutil
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from orchestrator import Gathered, run_task
from tasks.analysis.figures import Chart, _figure
from tasks.analysis.statistics import bootstrap, mean_over_replicates, median, trimmed_mean
from tasks.lm.perplexity import Perplexity
from tasks.vignettes.build import Build
from tasks.vignettes.report import Report
from tasks.vignettes.score import Score
from tasks.vignettes.vignette import item_measures

HOSTILE = "<script>$\\x$_"


def test_measures_of_an_item():
    measures = item_measures([20, 10, 10], [5, 1, 2])
    assert (measures["repeat_surprisal"], measures["repeat_loss_change"]) == (15, 80)
    assert item_measures([20], [5])["repeat_surprisal"] is None


@pytest.mark.parametrize("seed", range(5))
def test_weighted_statistics_equal_those_of_the_repeated_values(seed):
    generator = np.random.default_rng(seed)
    values, counts = np.sort(generator.normal(size=17)), generator.integers(0, 5, (3, 17))
    assert median(values, counts) == pytest.approx([np.median(values.repeat(row)) for row in counts])
    assert trimmed_mean(values, counts) == pytest.approx([stats.trim_mean(values.repeat(row), 0.1) for row in counts])


def test_the_bootstrap_resamples_sets_so_that_copies_add_no_certainty():
    values = np.random.default_rng(0).normal(size=23)
    once = bootstrap(values.tolist(), list(range(23)), median)
    assert bootstrap(values.repeat(10).tolist(), np.arange(23).repeat(10).tolist(), median) == once
    assert once.low < once.value < once.high


def test_the_interval_over_replicates_is_students():
    estimate = mean_over_replicates([1, 2, 6])
    assert (estimate.low, estimate.high) == pytest.approx(stats.t.interval(0.95, 2, 3, stats.sem([1, 2, 6])))


def test_a_report_over_seeds_and_designs(tiny_gpt2, tmp_path):
    vignettes = run_task(
        Build.model_validate({"sets": 3, "rotations": 1, "designs": [{"set_sizes": [3, 10]}, {"lengths": [4, 26]}]}),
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
    assert (summary[0]["n"], summary[0]["replicates"], summary[0]["interval"]) == (3, 2, "t over seed")
    assert [(row["set_size"], row["condition"]) for row in summary if row["published"]] == [(3, "repeat")] * 2

    figures = result.folder / "figures"
    assert sorted(path.suffix for path in figures.iterdir()) == [".csv"] * 4 + [".pdf"] * 4 + [".png"] * 4
    with (figures / "2-repeat-surprisal-by-set-size.csv").open() as file:
        drawn = [float(row["repeat_surprisal"]) for row in csv.DictReader(file)]
    assert drawn == [row["repeat_surprisal"] for row in summary if row["length"] == 26]
    page = (result.folder / "report.html").read_text()
    assert "&lt;script&gt;" in page and "<script" not in page and page.count("src=") == page.count('src="data:') == 4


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
        (np.mean(perplexities.table("summary")["perplexity"]), 2)
    )


def test_whole_numbers_get_whole_ticks():
    rows = [{"epoch": epoch, "loss": 1 / epoch} for epoch in range(1, 21)]
    (axes,) = _figure(Chart("Loss", "", rows, "epoch", "loss", "Nats")).axes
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
