"""Attention in which each node of a prefix tree sees only its ancestors, for models of `transformers`."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from models.prefix_tree import Tree, shared_length

NAME = "prefix_tree"
_UNDERSTOOD = ("scaling", "dropout", "sliding_window", "is_causal", "position_ids", "cache_position", "use_cache")
"""The options of attention that are applied here or cannot matter. A soft cap or sinks are not among them."""
# Short runs skip most of the masked pairs; a GPU gains more from few, large kernels.
RUN_NODES = {"cpu": 64, "cuda": 1024}


class Run(NamedTuple):
    """Consecutive nodes. They attend to each other and to the first one's ancestors, which are all that they need."""

    nodes: slice
    held: int
    """How many of its keys begin the previous run's too."""
    fresh: Tensor
    """The nodes of its other keys."""
    mask: Tensor
    """(nodes, keys)"""


def _bounds(tree: Tree, size: int) -> Iterator[tuple[int, int]]:
    """A run also ends where the tree turns far back, as the nodes from there on need few of its keys."""
    turns = np.flatnonzero(np.diff(tree.depths) < -2 * size) + 1
    for start, end in pairwise([0, *turns.tolist(), len(tree.depths)]):
        yield from pairwise([*range(start, end, size), end])


class Blocks:
    """A tree's nodes in runs."""

    def __init__(self, tree: Tree, device: torch.device, dtype: torch.dtype) -> None:
        self.calls = 0
        self.runs: list[Run] = []
        ends, previous = torch.from_numpy(tree.ends), list[int]()
        for start, end in _bounds(tree, RUN_NODES.get(device.type, RUN_NODES["cuda"])):
            nodes = torch.arange(start, end)
            keys = torch.cat([(ends[:start] > start).nonzero()[:, 0], nodes])
            sees = (keys <= nodes[:, None]) & (nodes[:, None] < ends[keys])
            mask = torch.zeros(sees.shape, dtype=dtype).masked_fill_(~sees, -torch.inf)
            held = shared_length(previous, previous := keys.tolist())
            self.runs.append(Run(slice(start, end), held, keys[held:].to(device), mask.to(device)))
        self.most_keys = max(run.mask.shape[1] for run in self.runs)


_blocks: ContextVar[Blocks] = ContextVar("blocks")


def _attend(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    """(1, heads, nodes, width) each, to (1, nodes, heads, width)."""
    if unknown := [name for name, value in options.items() if value is not None and name not in _UNDERSTOOD]:
        raise NotImplementedError(f"Attention over a tree would ignore {unknown}.")
    blocks = _blocks.get()
    blocks.calls += 1
    keys, values = (each.new_empty(1, each.shape[1], blocks.most_keys, each.shape[3]) for each in (key, value))
    output = query.new_empty(1, query.shape[2], query.shape[1], value.shape[3])
    for nodes, held, fresh, mask in blocks.runs:
        count = mask.shape[1]
        for stack, every in ((keys, key), (values, value)):
            stack[0, :, held:count] = every[0].transpose(0, 1).index_select(0, fresh).transpose(0, 1)
        output[:, nodes] = scaled_dot_product_attention(
            query[:, :, nodes],
            keys[:, :, :count],
            values[:, :, :count],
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
