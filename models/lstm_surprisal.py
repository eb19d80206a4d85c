"""Surprisal under an LSTM, which shares a prefix between texts by copying its state."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from models.awd_lstm import AwdLstm
from models.precision import without_tf32
from models.prefix_tree import Query, merge, packs
from models.surprisal import Bits, in_packs

PACK_TOKENS = 32768
STREAM_TOKENS = 2048


class LstmScorer:
    def __init__(self, model: AwdLstm) -> None:
        self.model = model.eval()

    @torch.inference_mode()
    @without_tf32()
    def surprisal(self, queries: Sequence[Query]) -> list[Bits]:
        return in_packs(queries, lambda budget: packs(queries, budget), self._score_tree, PACK_TOKENS)

    def _score_tree(self, queries: list[Query]) -> Tensor:
        """One step for each depth, over all nodes of that depth."""
        tree, device = merge(queries), self.model.bias.device
        outputs = self.model.bias.new_empty(len(tree.tokens), self.model.config.embedding)
        state, above = self.model.fresh_state(1), np.array([-1])
        for depth in range(tree.depths.max() + 1):
            nodes = np.flatnonzero(tree.depths == depth)
            # In depth-first order, a node's parent is the last node before it on the level above.
            parents = torch.from_numpy(np.searchsorted(above, nodes) - 1).to(device)
            copied = [(hidden[:, parents], cell[:, parents]) for hidden, cell in state]
            values, state = self.model(torch.from_numpy(tree.tokens[nodes])[None].to(device), copied)
            outputs[nodes], above = values[0], nodes
        targets = [query.tokens[position] for query in queries for position in query.wanted]
        return self.model.token_nats(outputs[tree.readers], torch.tensor(targets, device=device))

    @torch.inference_mode()
    @without_tf32()
    def stream_bits(self, tokens: Sequence[int]) -> float:
        """The summed surprisal of all tokens but the first, with the state carried from beginning to end."""
        stream, state, nats = torch.tensor(tokens, device=self.model.bias.device), self.model.fresh_state(1), 0.0
        for inputs, targets in zip(stream[:-1].split(STREAM_TOKENS), stream[1:].split(STREAM_TOKENS), strict=True):
            outputs, state = self.model(inputs[:, None], state)
            nats += self.model.token_nats(outputs[:, 0], targets).sum().item()
        return nats / math.log(2)
