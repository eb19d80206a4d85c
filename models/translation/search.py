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
    for token in (PAD, START, MEM):
        logits[:, token] = -torch.inf
    return logits


def _output(tokens: Sequence[int], flags: Sequence[bool]) -> Output:
    kept = [(token, flag) for token, flag in zip(tokens, flags, strict=True) if token not in (PAD, START, END)]
    return Output([token for token, _ in kept], [flag for _, flag in kept])


def _greedy(network: Translator, state: DecoderState, limits: Tensor) -> list[Output]:
    rows = torch.arange(len(limits), device=limits.device)
    while len(rows):
        tokens = state.write_or_emit(rows, _target_logits(network, state.hidden[rows]).argmax(1))
        rows = rows[(tokens != END) & (state.emitted[rows] < limits[rows])]
        state.read(rows)
    return list(map(_output, state.tokens.tolist(), state.flags.tolist()))


def _beam(network: Translator, state: DecoderState, limits: Tensor, search: Search) -> list[Output]:
    """Hypotheses compete at equal numbers of target tokens. What they write to memory in between is not scored."""
    beam, device = search.beam, limits.device
    sentences, ranks = torch.arange(len(limits), device=device), torch.arange(beam, device=device)
    scores = torch.full((len(limits), beam), -torch.inf, dtype=torch.float64, device=device)
    scores[:, 0] = 0
    # For each sentence: how many hypotheses have ended, and the best of them, with its last token apart.
    ended, top = torch.zeros_like(limits), torch.full_like(scores[:, 0], -torch.inf)
    top_tokens, top_flags, top_last = (
        state.tokens[::beam].clone(),
        state.flags[::beam].clone(),
        torch.zeros_like(limits),
    )
    length = 0
    while len(sentences):
        length += 1
        rows = (sentences[:, None] * beam + ranks).flatten()
        while len(writers := rows[state.writers(rows)]):
            state.append(writers, state.memory_tokens(writers), torch.ones_like(writers, dtype=torch.bool))
        # At most half of the candidates end, so a full beam goes on.
        each, words = (
            _target_logits(network, state.hidden[rows]).log_softmax(1).topk(min(2 * beam, network.output.out_features))
        )
        best, places = (scores.view(-1, 1) + each).view(len(sentences), -1).topk(2 * beam)
        origins = sentences[:, None] * beam + places // each.shape[1]
        tokens = words.view(len(sentences), -1).gather(1, places)
        ends = (tokens == END) | (limits[sentences, None] == length)

        final = best[:, :beam].masked_fill(~ends[:, :beam], -torch.inf) / length**search.length_penalty
        ended[sentences] += final.isfinite().sum(1)
        score, rank = final.max(1, keepdim=True)
        origin, better = origins.gather(1, rank)[:, 0], score > top[sentences, None]
        for kept, new in (
            (top[:, None], score),
            (top_tokens, state.tokens[origin]),
            (top_flags, state.flags[origin]),
            (top_last[:, None], tokens.gather(1, rank)),
        ):
            kept[sentences] = torch.where(better, new, kept[sentences])

        going = ((ended[sentences] < beam) & (limits[sentences] > length)).nonzero()[:, 0]
        open_ranks = ends[going].argsort(dim=1, stable=True)[:, :beam]
        scores, origins, tokens = (values[going].gather(1, open_ranks) for values in (best, origins, tokens))
        sentences, rows = sentences[going], rows.view(-1, beam)[going].flatten()
        state.copy_rows(rows, origins.flatten())
        state.append(rows, tokens.flatten(), torch.zeros_like(rows, dtype=torch.bool))
    found = zip(top_tokens.tolist(), top_flags.tolist(), top_last.tolist(), strict=True)
    return [_output([*tokens, last], [*flags, False]) for tokens, flags, last in found]
