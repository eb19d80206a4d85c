"""Fast scoring against the plain way."""

import math
import random

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForMaskedLM

from models.pretrained import load_pretrained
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("architecture", ["gpt_neox", "llama", "mamba"])
def test_what_all_logits_share_costs_no_digits_in_half_precision(architecture, dtype, tmp_path):
    model, queries = tiny(architecture, tie_word_embeddings=False).float(), branching_queries()
    expected = np.concatenate([plain(model, query) for query in queries])
    model.get_output_embeddings().weight.data += 1000
    model.save_pretrained(tmp_path)
    found = np.concatenate(TransformerScorer(load_pretrained(tmp_path, dtype)).surprisal(queries))
    assert abs(found - expected).mean() < 0.1


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_in_half_precision_only_the_output_side_of_a_tied_matrix_is_exact(architecture, tmp_path):
    (exact := tiny(architecture).float()).save_pretrained(tmp_path)
    model, queries = load_pretrained(tmp_path, torch.bfloat16), branching_queries()
    assert model.dtype == model.get_input_embeddings().weight.dtype == torch.bfloat16
    assert torch.equal(model.get_output_embeddings().weight, exact.get_output_embeddings().weight)
    expected = np.concatenate([plain(exact, query) for query in queries])
    assert abs(np.concatenate(TransformerScorer(model).surprisal(queries)) - expected).mean() < 0.1


@pytest.mark.parametrize("architecture", ["bert", "mobilebert"])
def test_a_masked_model_runs_in_half_precision(architecture, tmp_path):
    sizes = {"hidden_size": 32, "embedding_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    exact = AutoModelForMaskedLM.from_config(AutoConfig.for_model(architecture, vocab_size=100, **sizes)).eval()
    exact.save_pretrained(tmp_path)
    tokens = torch.tensor([[1, 7, 8, 2]])
    rough = load_pretrained(tmp_path, torch.bfloat16, masked=True)(tokens).logits
    torch.testing.assert_close(rough.float(), exact(tokens).logits, atol=0.05, rtol=0)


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
