"""Fast scoring against the plain way."""

import math
import random

import numpy as np
import pytest
import torch

from models.scoring.prefix_tree import Query, cut, merge, packs
from models.scoring.transformer import RUN_NODES, TransformerScorer
from tests.models.architectures import tiny


@torch.no_grad()
def plain(model, query):
    log_probabilities = model(torch.tensor([query.tokens], device=model.device)).logits[0].double().log_softmax(-1)
    return [-log_probabilities[position - 1, query.tokens[position]].item() / math.log(2) for position in query.wanted]


def branching_queries(count=24):
    """Texts that go on from parts of each other, with a duplicate and one that is a prefix of another."""
    generator, texts = random.Random(0), [[0, 5]]
    for _ in range(count):
        stem = generator.choice(texts)
        texts.append(
            stem[: generator.randint(1, min(len(stem), 40))] + generator.choices(range(100), k=generator.randint(1, 22))
        )
    texts += [texts[3], texts[4][:-1] + texts[4][-1:] + [7]]
    return [Query(text, sorted(generator.sample(range(1, len(text)), min(len(text) - 1, 5)))) for text in texts]


@pytest.mark.parametrize(
    ("architecture", "takes_trees"),
    [
        ("gpt2", True),
        ("gpt_neox", True),
        ("llama", True),
        ("gemma2", True),
        ("bloom", False),
        ("mistral", False),
        ("mamba", False),
    ],
)
def test_fast_equals_plain(architecture, takes_trees):
    model, queries = tiny(architecture), branching_queries()
    scorer = TransformerScorer(model)
    expected = np.concatenate([plain(model, query) for query in queries])
    for scorer.pack_tokens in (4096, 70):
        np.testing.assert_allclose(np.concatenate(scorer.surprisal(queries)), expected, atol=1e-4)
    assert scorer.takes_trees(60) == takes_trees


@pytest.mark.parametrize("architecture", ["gemma2", "gpt_oss"])
def test_a_slight_soft_cap_or_sink_is_not_dropped(architecture):
    model = tiny(
        architecture, attn_implementation="eager", attn_logit_softcapping=3.0 if architecture == "gemma2" else None
    )
    for name, parameter in model.float().named_parameters():
        if name.endswith("sinks"):
            parameter.data.fill_(-9)
    scorer, queries = TransformerScorer(model), branching_queries()
    expected = np.concatenate([plain(model, query) for query in queries])
    np.testing.assert_allclose(np.concatenate(scorer.surprisal(queries)), expected, atol=1e-4)
    assert not scorer.takes_trees(60)


@pytest.mark.parametrize("run_nodes", [1, 5, 64])
def test_the_length_of_attentions_runs_does_not_matter(run_nodes, monkeypatch):
    monkeypatch.setitem(RUN_NODES, "cpu", run_nodes)
    model, queries = tiny("llama"), branching_queries()
    scorer, expected = TransformerScorer(model), np.concatenate([plain(model, query) for query in queries])
    np.testing.assert_allclose(np.concatenate(scorer.surprisal(queries)), expected, atol=1e-4)
    assert scorer.takes_trees(60)


def test_a_tree_holds_each_prefix_once():
    tree = merge([Query([0, 1, 2, 9], [3]), Query([0, 1, 3, 4, 9], [2, 4]), Query([0, 5, 9], [2])])
    assert tree.tokens.tolist() == [0, 1, 2, 3, 4, 5]
    assert tree.depths.tolist() == [0, 1, 2, 2, 3, 1]
    assert tree.ends.tolist() == [6, 5, 3, 5, 5, 6]
    assert tree.readers.tolist() == [2, 1, 4, 5]


def test_cuts_fall_where_least_is_shared():
    assert cut([10] * 9, [0, 8, 8, 1, 8, 8, 1, 8, 8], budget=24) == [range(3), range(3, 6), range(6, 9)]
    assert packs([Query([0, 2, 2], [2]), Query([0, 1, 2], [2])], budget=1) == [[1], [0]]


def test_running_out_of_memory_halves_the_packs():
    model, queries = tiny("gpt2"), branching_queries()
    scorer = TransformerScorer(model)
    expected = np.concatenate(scorer.surprisal(queries))

    def small_device(_, arguments):
        if arguments[0].numel() > 100:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(small_device)
    np.testing.assert_allclose(np.concatenate(scorer.surprisal(queries)), expected, atol=1e-9)
