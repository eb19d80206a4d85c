"""The faster kernels against the GPT-2 of `transformers` as it comes."""

import pytest
import torch

from models.cpu import gpt2 as gpt2_kernels
from tests.models.architectures import tiny


def tuned():
    model = tiny("gpt2")
    gpt2_kernels.fuse_activations(model)
    model.config._attn_implementation = gpt2_kernels.TRAINING_ATTENTION
    return model


@torch.no_grad()
def test_equal_logits(monkeypatch):
    monkeypatch.setattr(gpt2_kernels, "CACHED_VALUES", 1000)
    tokens, models = torch.randint(100, (3, 70)), (tuned(), tiny("gpt2"))
    for model in models:
        model.transformer.h[0].mlp.c_fc.bias.copy_(torch.linspace(-30, 30, 128))
    torch.testing.assert_close(*(model(tokens).logits for model in models))


@pytest.mark.parametrize("length", [5, 64, 100])
def test_equal_dropout_masks_and_gradients(length):
    tokens = torch.randint(100, (3, length))

    def gradients(model):
        torch.manual_seed(1)
        model.train()(tokens, use_cache=False).logits.square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    torch.testing.assert_close(gradients(tuned()), gradients(tiny("gpt2")))
