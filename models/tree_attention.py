"""Attention in which each node of a prefix tree sees only its ancestors, for models of `transformers`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from models.prefix_tree import Tree

NAME = "prefix_tree"
# Small blocks skip most of the masked pairs; a GPU gains more from few, large kernels.
SHALLOW_BLOCK, DEEP_BLOCK, GPU_BLOCK = 96, 192, 1024


class Blocks:
    """A tree's nodes in runs.

    A run attends to itself and to its first node's ancestors, which are all that it needs.
    """

    def __init__(self, tree: Tree, device: torch.device, dtype: torch.dtype) -> None:
        self.calls = 0
        self.runs: list[tuple[slice, Tensor, Tensor]] = []
        ends = torch.from_numpy(tree.ends)
        size = GPU_BLOCK if device.type != "cpu" else DEEP_BLOCK if tree.depths.mean() > DEEP_BLOCK else SHALLOW_BLOCK
        for start in range(0, len(ends), size):
            nodes = torch.arange(start, min(start + size, len(ends)))
            keys = torch.cat([(ends[:start] > start).nonzero()[:, 0], nodes])
            sees = (keys <= nodes[:, None]) & (nodes[:, None] < ends[keys])  # (nodes, keys)
            mask = torch.zeros(sees.shape, dtype=dtype).masked_fill_(~sees, -torch.inf)
            self.runs.append((slice(start, start + len(nodes)), keys.to(device), mask.to(device)))


_blocks: ContextVar[Blocks] = ContextVar("blocks")


def _attend(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """(1, heads, nodes, width) each, to (1, nodes, heads, width)."""
    blocks = _blocks.get()
    blocks.calls += 1
    keys, values = key[0].transpose(0, 1), value[0].transpose(0, 1)  # (nodes, heads, width)
    output = query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
    for nodes, seen, mask in blocks.runs:
        output[:, nodes] = scaled_dot_product_attention(
            query[:, :, nodes],
            keys.index_select(0, seen).transpose(0, 1)[None],
            values.index_select(0, seen).transpose(0, 1)[None],
            attn_mask=mask,
            scale=options.get("scaling"),
            enable_gqa=key.shape[1] != query.shape[1],
        ).transpose(1, 2)
    return output, None


AttentionInterface.register(NAME, _attend)


@contextmanager
def over_tree(model: PreTrainedModel, tree: Tree) -> Iterator[Blocks]:
    """During the block, the model's attention follows the tree, if it is a model that lets attention be replaced."""
    config, blocks = model.config.get_text_config(), Blocks(tree, model.device, model.dtype)
    usual, token = config._attn_implementation, _blocks.set(blocks)
    config._attn_implementation = NAME
    try:
        yield blocks
    finally:
        config._attn_implementation = usual
        _blocks.reset(token)
