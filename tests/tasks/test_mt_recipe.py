"""What `mt.train` and `mt.evaluate` offer for small corpora."""

import numpy as np
import pytest
import torch

from orchestrator import run_task
from tasks.mt.corpus import Corpus
from tasks.mt.evaluate import Evaluate
from tasks.mt.subwords import Subwords, encode
from tests.trainings import MODELS, crashing_at, weights


def test_bpe_dropout_spells_the_same_text_anew_in_each_epoch_in_batches_of_like_size(trainings):
    trainee = trainings.task("translator", bpe_dropout=0.3, batch_tokens=80).trainee()
    spell, plain = Subwords.load(trainings.pairs.folder / "tokens").spell, trainee._train[1].lists()
    first, second = (trainee._pairs(epoch)[1].lists() for epoch in (0, 1))
    assert [*map(spell, plain)] == [*map(spell, first)] == [*map(spell, second)] and plain != first != second
    batches, longest = trainee.batches(0), max(map(len, first))
    assert sorted(np.concatenate([batch.examples for batch in batches])) == list(range(41))
    assert sum(batch.tokens for batch in batches) == sum(len(each) - 1 for each in first)
    assert all(abs(tokens - 80) < longest for tokens in sorted(batch.tokens for batch in batches)[1:])


def test_the_whole_recipe_resumes_exactly_and_chooses_by_bleu(trainings, tmp_path):
    corpus = run_task(Corpus(source="generated", max_pairs=100, vocabulary=400, shared_vocabulary=True), tmp_path)
    given = {
        "corpus": corpus,
        "model": MODELS["translator"] | {"tied": "all", "width": 32, "pre_norm": True},
        "memory": {"size": 0},
        "epochs": 8,
    }
    given |= {"bpe_dropout": 0.05, "batch_tokens": 80, "keep": {"epochs": [2, 3]}}
    task = trainings.task("translator", **given, checkpoint_seconds=1e-9)
    with crashing_at(15):
        run_task(task, tmp_path / "resumed")
    result = run_task(task, tmp_path)
    assert weights(run_task(task, tmp_path / "resumed").folder) == weights(result.folder)
    best = run_task(Evaluate(model=result), tmp_path).table("summary")["bleu"][0].as_py()
    assert 0 < best == pytest.approx(max(result.table("history")["valid_bleu"].to_pylist()))

    other = run_task(Corpus(source="generated", max_pairs=100, vocabulary=270), tmp_path)
    scored = run_task(Evaluate(model=result, corpus=other, subwords="corpus"), tmp_path)
    cut, texts = Subwords.load(other.folder / "tokens").target, scored.table("translations").to_pydict()
    lengths = [sum(len(ids) - 1 for ids in encode(cut, texts[side])) for side in ("hypothesis", "reference")]
    assert np.sum(scored.table("statistics")["bleu_subword"].to_pylist(), 0)[:2].tolist() == lengths

    averaged = Evaluate(model=result, checkpoint="average").load_model(0, "cpu").network
    each = [Evaluate(model=result, checkpoint="all").load_model(at, "cpu").network.output.weight for at in range(3)]
    assert averaged.source_embedding.weight is averaged.output.weight
    torch.testing.assert_close(averaged.output.weight, torch.stack(each).mean(0))


@pytest.mark.parametrize(("bleu", "best"), [([0, 9, 8], 1), ([0, 0, 0], 2)])
def test_by_default_the_best_weights_have_the_highest_bleu_and_then_the_lowest_loss(trainings, bleu, best):
    history = [{"valid_bleu": score, "valid_loss": loss} for score, loss in zip(bleu, [5, 4, 3], strict=True)]
    assert min(history, key=trainings.task("translator").cost) is history[best]
    assert min(history, key=trainings.task("translator", best_by="loss").cost) is history[2]


def test_what_the_recipe_needs_is_asked_for(trainings):
    with pytest.raises(ValueError, match="shared_vocabulary: true"):
        trainings.task("translator", model={"tied": "all"})
    with pytest.raises(ValueError, match="give it `keep`"):
        Evaluate(model=trainings.run("translator"), checkpoint="average")
