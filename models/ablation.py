"""Ablates a transformer's attention during a block, and leaves the loaded model as it was."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_INPUTS = ("q_proj", "c_attn", "query_key_value", "qkv_proj")
_OUTPUTS = ("o_proj", "c_proj", "out_proj", "dense")


class CannotAblate(ValueError):
    pass


def _weight(layer: nn.Module) -> Tensor:
    """A view of a linear layer's weight as (outputs, inputs)."""
    weight: Tensor = layer.get_parameter("weight").data
    return weight.T if type(layer).__name__ == "Conv1D" else weight


def _attention_layers(model: PreTrainedModel) -> list[nn.Module]:
    if not hasattr(getattr(model, "config", None), "get_text_config"):
        raise CannotAblate("it is not a model of `transformers`")
    found = [module for module in model.modules() if any(hasattr(module, name) for name in _INPUTS)]
    if len(found) != model.config.get_text_config().num_hidden_layers:
        raise CannotAblate(
            f"the attention of a {model.config.model_type} model is not laid out in a way that is known here"
        )
    return found


def blocks_of(model: PreTrainedModel) -> list[nn.Module]:
    """Its layers, from the bottom up."""
    count = model.config.get_text_config().num_hidden_layers
    return list(next(each for each in model.modules() if isinstance(each, nn.ModuleList) and len(each) == count))


def input_projections(block: nn.Module) -> list[nn.Module]:
    """The layers of one block that make its queries, keys and values."""
    return [each for name, each in block.named_modules() if name.rpartition(".")[2] in (*_INPUTS, "k_proj", "v_proj")]


def output_projections(model: PreTrainedModel) -> list[nn.Module]:
    """For each layer, the one whose input is the heads' outputs side by side."""
    names = [
        (layer, next((name for name in _OUTPUTS if hasattr(layer, name)), None)) for layer in _attention_layers(model)
    ]
    if getattr(model.config, "slow_but_exact", False) or not all(name for _, name in names):  # BLOOM then bypasses it.
        raise CannotAblate(f"it is not known here where a {model.config.model_type} model joins its heads")
    return [layer.get_submodule(str(name)) for layer, name in names]


def _queries_and_keys(model: PreTrainedModel) -> Iterator[Tensor]:
    """Views of each layer's query and key weights, as (heads, head width, inputs)."""
    layers, config = _attention_layers(model), model.config.get_text_config()
    heads = config.num_attention_heads
    for layer in layers:
        if hasattr(layer, "q_proj") and hasattr(layer, "k_proj"):
            query, key = _weight(layer.get_submodule("q_proj")), _weight(layer.get_submodule("k_proj"))
            width = len(key) // (getattr(config, "num_key_value_heads", None) or heads)
            yield from (query.unflatten(0, (heads, -1)), key.unflatten(0, (-1, width)))
        elif config.model_type == "gpt2":
            yield from _weight(layer.get_submodule("c_attn")).unflatten(0, (3, heads, -1))[:2]
        elif config.model_type in ("gpt_neox", "bloom"):
            yield from _weight(layer.get_submodule("query_key_value")).unflatten(0, (heads, 3, -1)).unbind(1)[:2]
        else:
            raise CannotAblate(f"it is not known here where a {config.model_type} model keeps its queries and keys")


@contextmanager
def shuffled_queries_and_keys(model: PreTrainedModel, seed: int, *, within_heads: bool) -> Iterator[None]:
    """All entries of each query and key matrix are permuted, or of each head's part of it. Values and biases stay."""
    generator = torch.Generator().manual_seed(seed)
    with ExitStack() as undo:
        for matrix in _queries_and_keys(model):
            undo.callback(matrix.copy_, matrix.to("cpu", copy=True))
            for part in matrix.unbind(0) if within_heads else [matrix]:
                part.copy_(part.flatten()[torch.randperm(part.numel(), generator=generator)].view(part.shape))
        yield


@contextmanager
def silenced_heads(
    model: PreTrainedModel, heads: Mapping[int, Sequence[int] | None], means: Tensor | None = None
) -> Iterator[None]:
    """The given heads of each given layer, or all of them for None, put out zeros; or their `means` (layers, width)."""
    layers, count = output_projections(model), model.config.get_text_config().num_attention_heads

    def silence(number: int, chosen: list[int], _: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
        by_head: Tensor = inputs[0].unflatten(-1, (count, -1)).clone()  # (…, heads, head width)
        by_head[..., chosen, :] = 0 if means is None else means[number].view(count, -1)[chosen].to(by_head)
        return by_head.flatten(-2)

    with ExitStack() as hooks:
        for number, chosen in heads.items():
            if number >= len(layers):
                raise CannotAblate(f"there is no layer {number}; its layers are 0 to {len(layers) - 1}")
            if chosen and max(chosen) >= count:
                raise CannotAblate(f"there is no head {max(chosen)}; a layer's heads are 0 to {count - 1}")
            hook = partial(silence, number, list(range(count) if chosen is None else chosen))
            hooks.enter_context(layers[number].register_forward_pre_hook(hook))
        yield
