"""`lm.train` on any architecture, with LoRA, and with a memory across segments."""

import math

import pytest
import torch
from transformers import AutoModelForCausalLM

from models.scoring.prefix_tree import Query
from models.scoring.segments import SegmentScorer
from models.segment_memory import SegmentRule, add_memory, segments
from orchestrator import InputError, run_task
from tasks.data.tokens import read_tokens
from tasks.lm.corpus import Corpus
from tasks.lm.perplexity import Perplexity
from tasks.lm.train import Train
from tasks.loading.language_model import LanguageModel
from tasks.surprisal.score import Score
from tests.models.architectures import tiny
from tests.trainings import ARCHITECTURES, SMALL, crashing_at, weights, write_text


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_it_resumes_exactly_and_is_scored_as_it_was_validated(trainings, kind, tmp_path):
    task = trainings.task(kind, checkpoint_seconds=1e-9, validate_every=3, keep={"steps": 3})
    with crashing_at(5):
        run_task(task, tmp_path / "a")
    resumed, result = (run_task(task, tmp_path / name) for name in "ab")
    assert all(weights(resumed.folder, which) == weights(result.folder, which) for which in ("last", "step-3"))
    losses = result.table("history")["valid_loss"].to_pylist()
    assert losses[-1] < losses[0]

    folder = result.folder / "weights/last"
    scorer, tokens = (
        LanguageModel(folder, "float32", ["cpu"], None, None).scorer,
        read_tokens(trainings.text.folder, "valid").tolist(),
    )
    windows = [tokens[start : start + 25] for start in range(0, len(tokens) - 1, 24)]
    bits = sum(each.sum() for each in scorer.surprisal([Query(each, list(range(1, len(each)))) for each in windows]))
    assert bits * math.log(2) / (len(tokens) - 1) == pytest.approx(losses[-1], abs=1e-4)
    assert run_task(Perplexity(model=result), tmp_path).table("summary")["perplexity"][0].as_py() < 300


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"type": "lama"}, "did you mean 'llama'"),
        ({"type": "llama", "config": {"rms_eps": 1}}, "no such field; did you mean 'rms_norm_eps'"),
        ({"type": "mamba", "heads": 2}, "a mamba model has no such size"),
        ({"type": "gpt_neox", "heads": 3}, "heads"),
        ({"type": "gptj", "heads": 2, "config": {"rotary_dim": 64}}, "does not run at these sizes"),
        ({"type": "rwkv", "layers": 1}, "does not run at these sizes"),
        ({"type": "llama", "heads": 2, "config": {"hidden_size": 32}}, "this comes from `width`"),
        ({"type": "bert", "heads": 2}, "sees the tokens that it predicts"),
    ],
)
def test_what_cannot_be_built_is_refused(trainings, model, message, tmp_path):
    with pytest.raises(InputError, match=message):
        run_task(trainings.task("llama", model=SMALL | model), tmp_path)


@pytest.mark.parametrize("kind", ["mamba2", "gptj", "gemma2", "opt", "mixtral", "xlstm"])
def test_the_sizes_mean_the_same_for_all(trainings, kind):
    folder = trainings.run("llama", model=SMALL | {"type": kind, "heads": 2}, max_steps=1).folder / "weights/last"
    config = LanguageModel(folder, "float32", ["cpu"], None, None).network.config
    heads = config.num_heads if kind in ("mamba2", "xlstm") else config.num_attention_heads
    assert (config.num_hidden_layers, heads, config.hidden_size) == (SMALL["layers"], 2, SMALL["width"])


def test_weight_decay_can_spare_norms_and_biases(trainings):
    decay = {"max_steps": 1, "optimizer": "adamw", "weight_decay": 10}
    plain, spared = (
        weights(trainings.run("gpt_neox", **each).folder)
        for each in ({"max_steps": 1}, decay | {"weight_decay_on": "matrices"})
    )
    assert {name for name in plain if plain[name] == spared[name]} == {
        name for name in plain if "norm" in name or "bias" in name
    }


@pytest.mark.parametrize("more", [{}, {"lora": {"rank": 2}}, {"lora": {}, "memory": {"segment": 8}}], ids=str)
def test_a_pretrained_model_goes_on_with_or_without_adapters(tiny_gpt2, more, tmp_path):
    files = {split: write_text(tmp_path / split, split, lines) for split, lines in [("train", 6), ("valid", 1)]}
    corpus = run_task(Corpus(**files, tokenizer={"name": tiny_gpt2}), tmp_path)
    given = {"corpus": corpus, "model": {"kind": "transformers", "pretrained": tiny_gpt2, "context": 64}, **more}
    given |= {"batch_size": 2, "learning_rate": 0.01, "schedule": {"warmup": 0}}
    first, whole = (run_task(Train(**given, epochs=epochs), tmp_path) for epochs in (1, 2))
    assert weights(run_task(Train(continue_from=first, epochs=2), tmp_path).folder) == weights(whole.folder)
    before, after = (
        AutoModelForCausalLM.from_pretrained(each).transformer for each in (tiny_gpt2, whole.folder / "weights/last")
    )
    assert torch.equal(before.wte.weight, after.wte.weight) == bool(more)
    scored = run_task(Perplexity(model=whole, split="valid", checkpoint="last"), tmp_path).table("summary")
    assert scored["perplexity"][0].as_py() == pytest.approx(
        whole.table("history")["valid_perplexity"][-1].as_py(), rel=1e-3
    )


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"lora": {"targets": ["c_attn", "lm_head"]}}, "'lm_head', which is no linear layer below the output layer"),
        ({"memory": {"segment": 16}}, "the memory would never be written"),
    ],
)
def test_what_would_not_be_trained_is_refused(tiny_gpt2, more, message, tmp_path):
    corpus = run_task(Corpus(train=write_text(tmp_path / "t", "train", 6), tokenizer={"name": tiny_gpt2}), tmp_path)
    model = {"kind": "transformers", "pretrained": tiny_gpt2, "context": 16}
    with pytest.raises(InputError, match=message):
        run_task(Train(corpus=corpus, model=model, **more), tmp_path)


def test_a_folder_with_a_memory_is_known_as_one_and_scores_in_bfloat16(trainings, tmp_path):
    result = trainings.run("mamba", memory={"segment": 7}, max_steps=1)
    task = Perplexity(model=result.folder / "weights/last", corpus=trainings.text, precision="bfloat16")
    rough, exact = (
        run_task(each, tmp_path).table("summary")["perplexity"][0].as_py() for each in (task, Perplexity(model=result))
    )
    assert task.has_memory() and rough == pytest.approx(exact, rel=0.05)


def with_memory(architecture="llama", **settings):
    add_memory(model := tiny(architecture), rule := SegmentRule(**{"segment": 3, "size": 2} | settings))
    return model.double(), rule


def outputs(model, rule, tokens, **options):
    return torch.cat([each for each, _ in segments(model, rule, tokens, **options)], 1)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mamba"])
@pytest.mark.parametrize("settings", [{}, {"content": "tokens"}, {"size": 0}], ids=str)
def test_no_position_sees_a_later_one_and_only_a_memory_crosses_segments(architecture, settings):
    (model, rule), tokens = with_memory(architecture, **settings), torch.arange(1, 12).repeat(12, 1)
    tokens[range(1, 12), range(11)] = 50
    found = outputs(model, rule, tokens)
    changed = (found[1:] - found[0]).abs().amax(2) > 1e-9  # (the changed token, the position)
    assert not changed.tril(-1).any() and changed.diagonal().all()
    assert changed[:3, 3:].any() == bool(rule.size)


@pytest.mark.parametrize("unroll", [0, 1, 2, None])
def test_gradients_cross_exactly_unroll_segments(unroll):
    (model, rule), tokens = with_memory(unroll=unroll), torch.arange(30).view(2, 15)
    for row, length in enumerate(lengths := torch.tensor([15, 11])):
        model.zero_grad()
        outputs(model, rule, tokens, lengths=lengths)[row, length - 1, 0].backward()
        reached = {int(at) // 3 for at in model.get_input_embeddings().weight.grad[tokens[row]].any(1).nonzero()}
        last = int(length - 1) // 3
        assert reached == set(range(0 if unroll is None else last - unroll, last + 1))


def test_a_hidden_memory_holds_nothing_and_a_swapped_one_the_other_text():
    scorer, ending = SegmentScorer(*with_memory()), [7, 8, 9] * 3
    queries = [Query([0, first, first, *ending], list(range(4, 12))) for first in (1, 2)]
    one, other = (each.tolist() for each in scorer.surprisal(queries))
    with scorer.controlled("swapped"):
        assert [each.tolist() for each in scorer.surprisal(queries)] == [pytest.approx(other), pytest.approx(one)]
    with scorer.controlled("hidden"):
        assert len({tuple(each.round(9)) for each in scorer.surprisal(queries)}) == 1
    assert one != pytest.approx(other) and scorer.surprisal(queries)[0].tolist() == one


def test_a_memory_of_tokens_is_carried_through_any_length_and_can_be_read(trainings, tmp_path):
    (tmp_path / "t.txt").write_text("Alice copied the list " * 40)
    model = trainings.run("tokens")
    words, hidden = (
        run_task(Score(model=model, texts=tmp_path / "t.txt", ablation=each), tmp_path).table("words").to_pydict()
        for each in (None, "hidden")
    )
    assert words["context"][-1] == 159 and [len(held.split()) for held in words["memory_tokens"]] == [0] * 7 + [2] * 153
    assert words["surprisal"][:7] == hidden["surprisal"][:7] and words["surprisal"][7] != hidden["surprisal"][7]
