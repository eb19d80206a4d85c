"""Surprisal under a causal model of `transformers`: by attention over prefix trees, or else in padded batches."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from itertools import chain, pairwise
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, PreTrainedModel

from models.ablation import blocks_of, input_projections
from models.output_layer import in_pieces
from models.scoring.prefix_tree import Query, Tree, merge, packs, shared_length
from models.scoring.scorers import Bits, by_length, in_packs, padded, read_out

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
            stack[0, :, held:count] = every[0].transpose(0, 1).index_select(0, fresh.to(key.device)).transpose(0, 1)
        output[:, nodes] = scaled_dot_product_attention(
            query[:, :, nodes],
            keys[:, :, :count],
            values[:, :, :count],
            attn_mask=mask.to(key.device),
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


PACK_TOKENS = {"cpu": 2560, "cuda": 8192}
PROBE_STEP = 32
# Rounding alone gives GPT-2 1e-5 bits in float32, and Pythia, whose logits are large, up to 0.002.
TOLERANCE_BITS = {torch.float32: 0.004, torch.float64: 1e-4}
HALF_TOLERANCE_BITS = 0.5
_WINDOWS = ("sliding_window", "window_size", "attention_chunk_size", "attention_window_size")


Change = Callable[[], AbstractContextManager[None]]


class TransformerScorer:
    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model.eval()
        self.pack_tokens = PACK_TOKENS.get(model.device.type, PACK_TOKENS["cuda"])
        self._takes_trees: dict[int, bool] = {}

    @torch.inference_mode()
    def surprisal(self, queries: Sequence[Query], marks: Tensor | None = None) -> list[Bits]:
        groups, score = self._way_for(queries)
        return in_packs(queries, groups, partial(score, marks=marks), self.pack_tokens)

    @torch.inference_mode()
    def sweep(self, queries: Sequence[Query], changes: Sequence[tuple[int, Change]]) -> list[Bits]:
        """For each query (tokens, 1 + changes): its bits as the model is, and under each change to a numbered layer.

        The layers below that one are not computed again, nor are its own queries, keys and values.
        """
        (groups, score), blocks = self._way_for(queries), blocks_of(self.model)
        projections = [input_projections(block) for block in blocks]

        def score_all(pack: list[Query]) -> Tensor:
            outputs: dict[nn.Module, Any] = {}

            def keep(module: nn.Module, _: Any, output: Any) -> None:
                outputs[module] = _replay(output, copy=module not in blocks)

            with ExitStack() as hooks:
                for module in chain(blocks, *projections):
                    hooks.enter_context(module.register_forward_hook(keep))
                columns = [score(pack)]
            for layer, change in changes:
                with ExitStack() as replayed, change():
                    for module in blocks[:layer] + projections[layer]:
                        replay = partial(_replay, outputs[module], copy=module not in blocks)
                        replayed.enter_context(patch.object(module, "forward", replay))
                    columns.append(score(pack))
            return torch.stack(columns, 1)

        return in_packs(queries, groups, score_all, self.pack_tokens)

    def _way_for(self, queries: Sequence[Query]) -> tuple[Callable[[int], list[list[int]]], Callable[..., Tensor]]:
        if self.takes_trees(max((query.wanted[-1] for query in queries), default=1)):
            return partial(packs, queries), self._score_tree
        return partial(by_length, queries), self._score_padded

    @torch.inference_mode()
    def takes_trees(self, length: int) -> bool:
        """Whether a tree gives what a plain pass gives, on texts up to this length.

        It does not with ALiBi, a window shorter than the text, or recurrent layers.
        """
        config = self.model.config.get_text_config()
        length = min(
            math.ceil(length / PROBE_STEP) * PROBE_STEP, getattr(config, "max_position_embeddings", None) or 1 << 30
        )
        if length not in self._takes_trees:
            windowed = any(0 < (getattr(config, name, None) or 0) < length for name in _WINDOWS)
            self._takes_trees[length] = not windowed and self._probe(length)
            print(
                f"Texts of up to {length} tokens are scored in "
                f"{'prefix trees' if self._takes_trees[length] else 'padded batches'}."
            )
        return self._takes_trees[length]

    def _probe(self, length: int) -> bool:
        # A short branch comes first, so the long text's nodes lie away from their positions and beside foreign nodes.
        size = self.model.config.get_text_config().vocab_size
        motif = np.random.default_rng(0).integers(size // 50 + 1, size // 2 + 2, 24).tolist()
        long = (motif * length)[: length + 1]
        short = [*long[:2], 0, *motif[::-1]][: length + 1]
        queries = sorted(
            (Query(text, list(range(1, len(text)))[-12:]) for text in (short, long)), key=lambda query: query.context
        )
        try:
            in_tree = self._score_tree(queries, probing=True)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # An architecture that cannot take the tree fails in ways of its own.
            return False
        plain = torch.cat([self._score_padded([query]) for query in queries])
        tolerance = TOLERANCE_BITS.get(self.model.dtype, HALF_TOLERANCE_BITS)
        return bool((in_tree - plain).abs().max() / math.log(2) < tolerance)

    def _score_tree(self, queries: list[Query], marks: Tensor | None = None, *, probing: bool = False) -> Tensor:
        tree, device = merge(queries), self.model.device
        tokens, depths = (torch.from_numpy(array)[None].to(device) for array in (tree.tokens, tree.depths))
        readers = torch.from_numpy(tree.readers)
        with over_tree(self.model, tree) as blocks, _last_mlp_only_at(self.model, readers.unique().to(device)):
            nats = self._read(queries, readers, marks, input_ids=tokens, position_ids=depths)
        if probing and blocks.calls != self.model.config.get_text_config().num_hidden_layers:
            raise NotImplementedError("Some layers mix tokens by other means than replaceable attention.")
        return nats

    def _score_padded(self, queries: list[Query], marks: Tensor | None = None) -> Tensor:
        tokens, readers = padded(queries, self.model.device)
        return self._read(queries, readers, marks, input_ids=tokens, attention_mask=torch.ones_like(tokens))

    def _read(self, queries: list[Query], readers: Tensor, marks: Tensor | None, **inputs: Tensor) -> Tensor:
        """Nats of the wanted tokens. `readers` are the positions, counted through the batch, that predict them."""
        device = self.model.device
        rows, row_of = (each.to(device) for each in readers.unique(return_inverse=True))
        targets = torch.tensor(
            [query.tokens[position] for query in queries for position in query.wanted], device=device
        )

        # The output layer gets only these rows; whatever the model does to its logits afterwards still applies.
        def only_rows(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
            return arguments[0].flatten(0, 1)[rows.to(arguments[0].device)][None]

        with (layer := self.model.get_output_embeddings()).register_forward_pre_hook(only_rows), in_pieces(layer):
            logits = self.model(**inputs, use_cache=False).logits.flatten(0, 1)
        if len(logits) != len(rows):  # The model used the layer's weights without calling it.
            logits = logits[rows]
        return read_out(logits, row_of, targets, marks)


def _replay(output: Any, *_: Any, copy: bool, **__: Any) -> Any:
    """Some architectures rotate or clip their queries in place."""
    return output.clone() if copy else output


@contextmanager
def _last_mlp_only_at(model: PreTrainedModel, rows: Tensor) -> Iterator[None]:
    """Nothing reads the last feed-forward block's output at the other positions."""
    blocks = [module for name, module in model.named_modules() if name.endswith(".mlp")]
    if not blocks:
        yield
        return
    shape = torch.Size()

    def select(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
        nonlocal shape
        shape = arguments[0].shape
        return arguments[0][..., rows.to(arguments[0].device), :]

    def spread(_: Any, __: Any, output: Tensor) -> Tensor:
        return output.new_zeros(shape).index_copy_(-2, rows.to(output.device), output)

    with blocks[-1].register_forward_pre_hook(select), blocks[-1].register_forward_hook(spread):
        yield
