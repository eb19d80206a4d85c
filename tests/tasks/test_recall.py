"""`recall.corpus` and `recall.accuracy`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from orchestrator import Gathered, InputError, run_task
from tasks.analysis.report import Report
from tasks.data.tokens import Examples
from tasks.lm.train import Train
from tasks.recall.accuracy import Accuracy
from tasks.recall.corpus import AGAIN, LIST, PAUSE, Corpus
from tasks.vignettes.score import Score

LLAMA = {"type": "llama", "layers": 2, "heads": 4, "width": 64, "context": 64}


@pytest.mark.parametrize("kind", ["lists", "copy", "reverse", "associative"])
def test_the_loss_is_on_the_answers_and_no_test_example_is_in_training(kind, tmp_path):
    corpus = run_task(Corpus(kind=kind, symbols=8, lengths=[3], gaps=[0, 4], train=3000, valid=9, test=50), tmp_path)
    inputs, targets = Examples(corpus.folder, "train", 0).take(np.arange(3000))
    for row, wanted in zip(inputs[:40].tolist(), targets.tolist(), strict=False):
        answers = [(at, token) for at, token in enumerate(wanted) if token >= 0]
        if kind == "associative":
            assert {row[at]: token for at, token in answers} == dict(zip(row[1:7:2], row[2:7:2], strict=True))
            assert all(at % 2 and row[at + 1 :][:1] in ([], [PAUSE]) for at, _ in answers)
        else:
            assert [token for _, token in answers] == row[2:5][:: -1 if kind == "reverse" else 1]
            assert (row[1], row[answers[0][0]], row[answers[1][0]]) == (LIST, AGAIN, answers[0][1])

    def recalled(row):
        return frozenset(zip(row[1:7:2], row[2:7:2], strict=True)) if kind == "associative" else tuple(row[:5])

    test = corpus.table("test").to_pydict()
    assert not {*map(recalled, test["inputs"])} & {*map(recalled, inputs.tolist())}
    assert len(set(test["example"])) == len(set(test["text"])) < 100


@pytest.mark.parametrize("kind", ["reverse", "associative"])
def test_accuracy_is_that_of_a_plain_pass_also_beyond_the_lengths_of_training(kind, tmp_path):
    corpus = run_task(
        Corpus(kind=kind, symbols=8, lengths=[2], test_lengths=[2, 4], train=640, valid=9, test=30), tmp_path
    )
    model = run_task(Train(corpus=corpus, model=LLAMA | {"width": 16}, epochs=1, learning_rate=0.01), tmp_path)
    network, right = AutoModelForCausalLM.from_pretrained(model.folder / "weights/best"), {2: [], 4: []}
    for row in corpus.table("test").to_pylist():
        guesses = network(torch.tensor([row["inputs"]])).logits[0, row["places"]].argmax(1)
        right[row["length"]] += (guesses == torch.tensor(row["answers"])).tolist()
    summary = (scored := run_task(Accuracy(model=model), tmp_path)).table("summary").to_pydict()
    assert summary["accuracy"] == pytest.approx([100 * np.mean(each) for each in right.values()]) and min(
        summary["accuracy"]
    )
    assert (summary["in_training"], summary["chance"]) == ([True, False], [25 if kind == "associative" else 12.5] * 2)
    cells = Gathered(tuple(replace(scored, axes={"seed": seed}) for seed in (1, 2)))
    report = run_task(Report(results=cells, table="items", values="accuracy", over="seed", figures=[]), tmp_path)
    assert report.table("summary")["low"].to_pylist() == pytest.approx(summary["low"])
    with pytest.raises(InputError, match="other tokens than this corpus"):
        run_task(Accuracy(model=model, corpus=run_task(Corpus(train=1, valid=1), tmp_path)), tmp_path)


def test_the_lists_are_vignettes_too_and_an_lstm_trains_on_them(tmp_path):
    corpus = run_task(Corpus(loss="all", permuted=0.2, train=320, valid=9, test=8), tmp_path)
    model = run_task(Train(corpus=corpus, model={"kind": "awd-lstm", "layers": 1, "embedding": 8}, epochs=1), tmp_path)
    words = (
        run_task(Score(model=model, vignettes=corpus, where={"condition": "repeat"}), tmp_path)
        .table("words")
        .to_pylist()
    )
    answers = run_task(Accuracy(model=model), tmp_path).table("items")["surprisal"].to_pylist()
    assert [row["surprisal"] for row in words if row["list"] == 2] == pytest.approx(answers, abs=1e-4)


def accuracy(folder, corpus, **settings):
    usual = {
        "model": LLAMA,
        "batch_size": 64,
        "learning_rate": 2e-3,
        "epochs": 1,
        "schedule": {"kind": "cosine", "warmup": 50},
    }
    model = run_task(Train(corpus=run_task(corpus, folder), **usual | settings), folder)
    (row,) = run_task(Accuracy(model=model), folder).table("summary").to_pylist()
    print(settings, row)
    return row


@pytest.mark.long
def test_two_layers_of_attention_learn_associative_recall(tmp_path):
    assert (
        accuracy(tmp_path, Corpus(kind="associative", symbols=64, gaps=[8], train=160_000, test=500))["accuracy"] > 99
    )


@pytest.mark.long
def test_a_vector_memory_carries_a_list_across_an_empty_segment_and_none_stays_at_chance(tmp_path):
    corpus = Corpus(train=128_000, test=500)
    assert accuracy(tmp_path, corpus, memory={"segment": 6})["accuracy"] > 95
    forgetful = accuracy(tmp_path, corpus, memory={"segment": 6, "size": 0})
    assert forgetful["accuracy"] == pytest.approx(forgetful["chance"], abs=1.5)
