"""Ablations change what they name, and nothing else."""

from copy import deepcopy

import pytest
import torch

from models.ablation import CannotAblate, shuffled_queries_and_keys, silenced_heads
from tests.models.architectures import tiny

TOKENS = torch.arange(1, 13)[None]


def queries_keys_values(model):
    """The first layer's matrices, each as (heads, all its entries), spelled out for each architecture."""
    match model.config.model_type:
        case "gpt2":
            parts = model.transformer.h[0].attn.c_attn.weight.T.chunk(3)
        case "gpt_neox":
            parts = model.gpt_neox.layers[0].attention.query_key_value.weight.view(4, 24, 32).chunk(3, 1)
        case "llama":
            attention = model.model.layers[0].self_attn
            parts = attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight
    return [part.detach().reshape(-1, 8 * 32).clone() for part in parts]


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama"])
@pytest.mark.parametrize("within_heads", [False, True])
def test_shuffling_permutes_queries_and_keys_only(architecture, within_heads):
    before, model = tiny(architecture), tiny(architecture)
    with shuffled_queries_and_keys(loaded := model, 1, within_heads=within_heads):
        model = deepcopy(loaded)
    assert torch.equal(loaded(TOKENS).logits, before(TOKENS).logits)
    old, new = queries_keys_values(before), queries_keys_values(model)
    assert torch.equal(old[2], new[2])
    for one, other in zip(old[:2], new[:2], strict=True):
        assert not torch.equal(one, other)
        assert torch.equal(one.flatten().sort().values, other.flatten().sort().values)
        assert torch.equal(one.sort().values, other.sort().values) == within_heads
    changed = [
        name for name, weight in model.state_dict().items() if not torch.equal(weight, before.state_dict()[name])
    ]
    assert len(changed) == (4 if architecture == "llama" else 2)


def test_a_silenced_head_is_one_whose_values_are_zero():
    model, expected = tiny("gpt2"), tiny("gpt2")
    expected.transformer.h[1].attn.c_attn.weight.data[:, 64 + 16 : 64 + 24] = 0
    with silenced_heads(model, {1: [2]}):
        torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits)
    assert torch.equal(model(TOKENS).logits, tiny("gpt2")(TOKENS).logits)


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama", "bloom"])
def test_with_all_layers_silenced_nothing_reaches_back(architecture):
    model, other = tiny(architecture), TOKENS.clone()
    other[0, 0] = 50
    assert not torch.allclose(model(TOKENS).logits[0, -1], model(other).logits[0, -1])
    with silenced_heads(model, {0: None, 1: None}):
        torch.testing.assert_close(model(TOKENS).logits[0, -1], model(other).logits[0, -1])


def test_parts_that_do_not_exist_are_refused():
    with (
        pytest.raises(CannotAblate, match="no layer 2; its layers are 0 to 1"),
        silenced_heads(tiny("gpt2"), {2: None}),
    ):
        pass
    with pytest.raises(CannotAblate, match="mamba"), shuffled_queries_and_keys(tiny("mamba"), 0, within_heads=False):
        pass
