"""Translates a batch of sources, greedily or with a beam. Memory is written as in training."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from models.translation import END, MEM, PAD, START
from models.translation.decoding import DecoderState
from models.translation.memory import MemoryRule, Seeds
from models.translation.network import Translator


@dataclass(frozen=True)
class Output:
    """Target and memory tokens in the order written, without the start and end tokens."""

    tokens: list[int]
    flags: list[bool]

    @property
    def target(self) -> list[int]:
        return [token for token, flag in zip(self.tokens, self.flags, strict=True) if not flag]

    @property
    def memory(self) -> list[int]:
        return [token for token, flag in zip(self.tokens, self.flags, strict=True) if flag]


@dataclass(frozen=True)
class Search:
    beam: int = 1
    length_penalty: float = 1.0
    """A beam's hypotheses are ranked by log probability over length to this power."""
    hide_memory: bool = False


def padded(sequences: Sequence[Sequence[int]], device: torch.device) -> Tensor:
    longest = max(map(len, sequences))
    return torch.tensor([[*each, *[PAD] * (longest - len(each))] for each in sequences], device=device)


def most_tokens(source: Tensor) -> Tensor:
    """The limit on each translation's length, which depends on its own source alone."""
    return 2 * source.count_nonzero(1) + 10


@torch.inference_mode()
def translate(
    network: Translator,
    rule: MemoryRule,
    source: Tensor,
    seeds: Seeds,
    search: Search,
    given_memory: Sequence[Sequence[int]] | None = None,
) -> list[Output]:
    """`source` is (batch, length) and padded. With `given_memory`, writes take their tokens from there."""
    encoded, limits, copies = network.encode(source), most_tokens(source), np.arange(len(source)).repeat(search.beam)
    state = DecoderState(
        network,
        rule,
        encoded.select(torch.from_numpy(copies).to(source.device)),
        seeds[copies],
        int(limits.max()) + 1,
        hide_memory=search.hide_memory,
        given_memory=None if given_memory is None else [given_memory[row] for row in copies.tolist()],
    )
    return _greedy(network, state, limits) if search.beam == 1 else _beam(network, state, limits, search)


def _target_logits(network: Translator, hidden: Tensor) -> Tensor:
    logits: Tensor = network.output(hidden)
    logits[:, [PAD, START, MEM]] = -torch.inf
    return logits


def _output(state: DecoderState, row: int) -> Output:
    length = int(state.lengths[row])
    pairs = zip(state.tokens[row, :length].tolist(), state.flags[row, :length].tolist(), strict=True)
    kept = [(token, flag) for token, flag in pairs if token not in (START, END)]
    return Output([token for token, _ in kept], [flag for _, flag in kept])


def _greedy(network: Translator, state: DecoderState, limits: Tensor) -> list[Output]:
    rows = torch.arange(len(limits), device=limits.device)
    while len(rows):
        writes, tokens = state.writes(rows), torch.empty_like(rows)
        tokens[~writes] = _target_logits(network, state.hidden[rows[~writes]]).argmax(1)
        if writes.any():
            tokens[writes] = state.memory_tokens(rows[writes])
        state.record(rows, tokens, writes)
        rows = rows[(tokens != END) & (state.emitted[rows] < limits[rows])]
        state.read(rows)
    return [_output(state, row) for row in range(len(limits))]


def _beam(network: Translator, state: DecoderState, limits: Tensor, search: Search) -> list[Output]:
    """Hypotheses compete at equal numbers of target tokens. What they write to memory in between is not scored."""
    beam, device = search.beam, limits.device
    sentences = torch.arange(len(limits), device=device)
    scores = torch.full((len(limits), beam), -torch.inf, dtype=torch.float64, device=device)
    scores[:, 0] = 0
    finished: list[list[tuple[float, Output]]] = [[] for _ in sentences]
    for length in range(1, int(limits.max()) + 1):
        rows = (sentences[:, None] * beam + torch.arange(beam, device=device)).flatten()
        while len(writers := rows[state.writes(rows)]):
            state.append(writers, state.memory_tokens(writers), torch.ones_like(writers, dtype=torch.bool))
        totals = scores[..., None] + _target_logits(network, state.hidden[rows]).log_softmax(1).unflatten(0, (-1, beam))
        best, places = totals.flatten(1).topk(2 * beam)  # At most half of them end, so a full beam goes on.
        origins, tokens = sentences[:, None] * beam + places // totals.shape[2], places % totals.shape[2]
        ends = (tokens == END) | (limits[sentences, None] == length)
        for index, rank in (ends & best.isfinite())[:, :beam].nonzero().tolist():
            output, last = _output(state, int(origins[index, rank])), int(tokens[index, rank])
            output = output if last == END else Output([*output.tokens, last], [*output.flags, False])
            finished[sentences[index]].append((float(best[index, rank]) / length**search.length_penalty, output))
        going = torch.tensor([len(finished[each]) < beam for each in sentences.tolist()], device=device) & (
            limits[sentences] > length
        )
        if not going.any():
            break
        kept = ends[going].argsort(dim=1, stable=True)[:, :beam]
        scores, origins, tokens = (each[going].gather(1, kept) for each in (best, origins, tokens))
        sentences, rows = sentences[going], rows.view(-1, beam)[going].flatten()
        state.copy_rows(rows, origins.flatten())
        state.append(rows, tokens.flatten(), torch.zeros_like(rows, dtype=torch.bool))
    return [max(each, key=lambda pair: pair[0])[1] for each in finished]
