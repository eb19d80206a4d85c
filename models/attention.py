"""Looks into a transformer's heads: where they attend, and what they put out on average."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import PreTrainedModel

from models.ablation import output_projections

WEIGHTS_AT_ONCE = 32 << 20


@torch.inference_mode()
def attention_weights(model: PreTrainedModel, texts: Sequence[list[int]]) -> Iterator[Tensor]:
    """For each text in turn: (layers, heads, query, key)."""
    config, longest = model.config.get_text_config(), max(map(len, texts))
    most = max(1, WEIGHTS_AT_ONCE // (config.num_hidden_layers * config.num_attention_heads * longest**2))
    for batch in (texts[start : start + most] for start in range(0, len(texts), most)):
        tokens = torch.tensor([text + [0] * (longest - len(text)) for text in batch], device=model.device)
        with patch.object(config, "_attn_implementation_internal", "eager"):  # Fused kernels return no weights.
            layers = model.base_model(input_ids=tokens, output_attentions=True, use_cache=False).attentions
        for row, text in enumerate(batch):
            yield torch.stack([each[row, :, : len(text), : len(text)].float().cpu() for each in layers])


@torch.inference_mode()
def mean_outputs(model: PreTrainedModel, texts: Sequence[list[int]]) -> Tensor:
    """(layers, width): the heads' outputs side by side, averaged over all tokens after the start token."""
    sums: list[Tensor] = []

    def add(_: Any, inputs: tuple[Tensor, ...]) -> None:
        sums.append(inputs[0][0, 1:].double().sum(0).cpu())

    with ExitStack() as hooks:
        for layer in (layers := output_projections(model)):
            hooks.enter_context(layer.register_forward_pre_hook(add))
        for text in texts:
            model.base_model(input_ids=torch.tensor([text], device=model.device), use_cache=False)
    return torch.stack(sums).view(len(texts), len(layers), -1).sum(0) / sum(len(text) - 1 for text in texts)
