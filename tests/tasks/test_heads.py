"""`heads.score`, `heads.ablate`, and ablations of chosen heads."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

from models.ablation import output_projections, silenced_heads
from models.attention import attention_weights, mean_outputs
from models.scoring.transformer import TransformerScorer
from orchestrator import InputError, run_task
from tasks.heads.ablate import Ablate
from tasks.heads.score import Score as Heads
from tasks.loading.ablation import Ablation
from tasks.vignettes.build import Build
from tasks.vignettes.score import Score
from tests.models.architectures import tiny
from tests.models.test_surprisal import branching_queries, plain


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama", "bloom"])
def test_a_sweep_equals_zeroing_rows_of_the_output_projection_and_skips_the_layers_below(architecture):
    model, queries, heads = tiny(architecture), branching_queries(), [(0, 1), (1, 3)]
    scorer, calls = TransformerScorer(model), []
    scorer.surprisal(queries)
    with output_projections(model)[0].register_forward_hook(lambda *_: calls.append(1)):
        scorer.surprisal(queries)
        once = len(calls)
        swept = np.concatenate(scorer.sweep(queries, [(n, partial(silenced_heads, model, {n: [h]})) for n, h in heads]))
    assert len(calls) == 3 * once
    for column, (layer, head) in enumerate(heads, 1):
        weight = output_projections(damaged := tiny(architecture))[layer].weight.data
        (weight if architecture == "gpt2" else weight.T)[8 * head : 8 * head + 8] = 0
        np.testing.assert_allclose(
            swept[:, column], np.concatenate([plain(damaged, each) for each in queries]), atol=1e-5
        )
    assert next(attention_weights(model, [[1, 2, 3], [4]])).sum(-1).flatten().tolist() == pytest.approx([1] * 24)


def test_a_head_that_is_set_to_its_mean_puts_that_out_and_no_hook_outlasts_an_error():
    model, texts = tiny("llama"), [[0, 5, 6, 7], [0, 9]]
    means, projection, seen = mean_outputs(model, texts), output_projections(model)[1], []
    with projection.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0][0, 1:])):
        for text in texts:
            model(torch.tensor([text]))
        assert torch.allclose(torch.cat(seen).mean(0), means[1])
        with silenced_heads(model, {1: [2]}, means):
            model(torch.tensor(texts[:1]))
    assert torch.equal(seen[-1][0, 16:24], means[1, 16:24]) and torch.equal(seen[-1][:, :16], seen[0][:, :16])
    with pytest.raises(RuntimeError):
        TransformerScorer(model).sweep(
            branching_queries(), [(1, partial(silenced_heads, model, {1: [2]}, means[:, :3]))]
        )
    assert not any(
        each._forward_hooks or each._forward_pre_hooks or "forward" in vars(each) for each in model.modules()
    )


def test_gpt2s_heads_are_the_known_ones(gpt2, tmp_path):
    frames = {"own": {"preface": "The tour of São Paulo stops at -", "prompt": "Again, the stops are -"}}
    vignettes = run_task(Build(sets=2, rotations=1, set_sizes=[5], frames=frames), tmp_path)
    rows = run_task(Heads(model=gpt2, vignettes=vignettes, sequences=16), tmp_path).table("heads").to_pylist()

    def top(score, count):
        return {f"{row['layer']}.{row['head']}" for row in sorted(rows, key=lambda row: -row[score])[:count]}

    assert top("induction", 5) == {"5.5", "6.9", "7.10", "5.1", "7.2"} and top("previous", 1) == {"4.11"}
    assert top("duplicate", 3) == {"3.0", "0.5", "0.1"} and top("twin", 2) < top("duplicate", 4)
    assert top("successor", 2) < top("induction", 8) and top("retrieval", 2) < top("induction", 15)
    assert max(row["induction"] for row in rows) == pytest.approx(0.93, abs=0.03)


def test_the_sweep_agrees_with_scoring_and_chosen_heads_are_tested_on_other_nouns(tiny_gpt2, tmp_path):
    given = {"model": tiny_gpt2, "vignettes": run_task(Build(sets=4, rotations=2, set_sizes=[3]), tmp_path)}
    choosing, testing = {"noun_set": [0, 1]}, {"noun_set": [2, 3]}
    sweep = run_task(Ablate(**given, where=choosing, replace="zero"), tmp_path)
    alone = run_task(Score(**given, where=choosing, ablation={"kind": "silence", "heads": [[1, 2]]}), tmp_path)
    rows = [row for row in sweep.table("heads").to_pylist() if (row["layer"], row["head"]) == (1, 2)]
    assert [row["repeat_surprisal"] for row in rows] == pytest.approx(
        alone.table("summary")["repeat_surprisal"].to_pylist()
    )

    chosen = {"scores": sweep, "by": "change", "count": 2}
    top, control = (Ablation(kind=kind, **chosen).chosen(None) for kind in ("top-heads", "random-heads"))
    repeated = sorted(
        (row for row in sweep.table("heads").to_pylist() if row["condition"] == "repeat"),
        key=lambda row: -row["change"],
    )
    assert {(layer, head) for layer in top for head in top[layer]} == {
        (row["layer"], row["head"]) for row in repeated[:2]
    }
    assert all(len(control[layer]) == len(top[layer]) and not {*control[layer]} & {*top[layer]} for layer in top)
    assert Ablation(kind="random-heads", **chosen | {"count": 8}).top_among_random(None) == 8
    for task in (Score, Ablate):
        with pytest.raises(InputError, match="chosen on nouns that they are to be tested on"):
            run_task(task(**given, ablation={"kind": "top-heads", **chosen}), tmp_path)
    novel = run_task(Heads(**given, where=choosing | {"condition": "novel"}, sequences=1), tmp_path)
    assert novel.table("summary")["twin"].to_pylist() == [None]
    with pytest.raises(InputError, match="has not measured twin"):
        Ablation(kind="top-heads", scores=novel, by="twin").chosen(None)
    zeroed, silenced, at_mean = (
        run_task(Score(**given, where=testing, ablation=ablation), tmp_path).table("items")
        for ablation in (
            {"kind": "top-heads", "replace": "zero", **chosen},
            {"kind": "silence", "heads": [[row["layer"], row["head"]] for row in repeated[:2]]},
            {"kind": "top-heads", **chosen},
        )
    )
    assert zeroed == silenced != at_mean


def test_trainings_of_our_own(trainings, tmp_path):
    vignettes = run_task(Build(set_sizes=[2], lengths=[4], rotations=2), tmp_path)
    given = {"model": trainings.run("gpt2", keep={"epochs": 1}), "checkpoint": "all", "vignettes": vignettes}
    result = run_task(Heads(**given), tmp_path)
    figure = next(result.folder.glob("figures/1-induction-and-recall*.csv")).read_text()
    assert Counter(line.partition(",")[0] for line in figure.splitlines())["repeat surprisal"] == 2
    assert run_task(Ablate(**given, each="layer"), tmp_path).table("heads")["head"].to_pylist() == [None] * 6
    ablated = run_task(Score(**given, ablation={"kind": "top-heads", "scores": result}), tmp_path)
    assert ablated.table("summary").num_rows == 6
    with pytest.raises(InputError, match="this model has no attention"):
        Heads(model=trainings.run("awd-lstm")).check()
