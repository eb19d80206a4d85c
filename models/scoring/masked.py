"""Pseudo-log-likelihood under a masked model: one pass for each token, with that token hidden."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from models.output_layer import in_pieces
from models.scoring.prefix_tree import Query
from models.scoring.scorers import Bits, in_packs, read_out

PACK_TOKENS = {"cpu": 2048, "cuda": 32768}


@dataclass(frozen=True)
class MaskedQuery(Query):
    """`tokens` have the special ones at both ends."""

    hidden: list[int]
    """For each wanted token: how many are masked, from that one on."""


class MaskedScorer:
    def __init__(self, model: PreTrainedModel, mask: int) -> None:
        self._model, self._mask = model.eval(), mask
        # In BERT's layout, what follows the last attention treats each position by itself.
        self._joins = [module for name, module in model.named_modules() if name.endswith(".attention.output")][-1:]
        probe = [MaskedQuery([0, 7, 8, 9, 2], [1, 3], [1, 1])]
        narrowed, joins, self._joins = self._try(probe), self._joins, []
        if narrowed is not None and torch.allclose(narrowed, self._score(probe), atol=2e-3, rtol=0.0):
            self._joins = joins

    def _try(self, probe: list[MaskedQuery]) -> Tensor | None:
        try:
            return self._score(probe)
        except (RuntimeError, TypeError, ValueError, IndexError):
            return None

    def surprisal(self, queries: Sequence[Any], marks: Tensor | None = None) -> list[Bits]:
        def by_equal_length(_: int) -> list[list[int]]:
            order = sorted(range(len(queries)), key=lambda index: len(queries[index].tokens))
            return [list(group) for _, group in groupby(order, lambda index: len(queries[index].tokens))]

        return in_packs(queries, by_equal_length, lambda pack: self._score(pack, marks), 0)

    @torch.inference_mode()
    def _score(self, queries: Sequence[Any], marks: Tensor | None = None) -> Tensor:
        """The queries are of one length, so nothing is padded."""
        device, length = self._model.device, len(queries[0].tokens)
        texts = torch.tensor([query.tokens for query in queries], device=device)
        copies = [
            (row, *each) for row, query in enumerate(queries) for each in zip(query.wanted, query.hidden, strict=True)
        ]
        results, most = [], max(1, PACK_TOKENS.get(device.type, PACK_TOKENS["cuda"]) // length)
        for part in torch.tensor(copies, device=device).tensor_split(-(-len(copies) // most)):
            (owner, at, hidden), rows = part.T, torch.arange(len(part), device=device)
            beyond = torch.arange(length, device=device) - at[:, None]
            logits = self._logits(texts[owner].masked_fill((beyond >= 0) & (beyond < hidden[:, None]), self._mask), at)
            results.append(read_out(logits, rows, texts[owner, at], marks))
        return torch.cat(results)

    def _logits(self, tokens: Tensor, at: Tensor) -> Tensor:
        """(copies, length), and a position for each, to (copies, vocabulary)."""
        rows = torch.arange(len(at), device=at.device)

        def narrow(_: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            return tuple(each[rows, at][:, None] for each in arguments)

        with in_pieces(self._model.get_output_embeddings()), ExitStack() as hooks:
            for module in self._joins or filter(None, [self._model.get_output_embeddings()]):
                hooks.enter_context(module.register_forward_pre_hook(narrow))
            logits: Tensor = self._model(input_ids=tokens).logits
        return logits[:, 0] if logits.shape[1] == 1 else logits[rows, at]
