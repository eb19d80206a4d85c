"""Training with working memory: mix memory tokens into the reference without gradients, then score the mixture."""

import torch
from torch import Tensor

from models.output_layer import cross_entropy
from models.translation import PAD
from models.translation.decoding import DecoderState
from models.translation.memory import MemoryRule, Seeds
from models.translation.network import EncoderOutput, Translator


@torch.inference_mode()
def _write(
    network: Translator, rule: MemoryRule, source: EncoderOutput, reference: Tensor, targets: Tensor, seeds: Seeds
) -> DecoderState:
    state = DecoderState(network, rule, source, seeds, reference.shape[1])
    # A row drops out once it can write no more: its memory is full, or its end token is in place.
    rows = (state.written < rule.size).nonzero()[:, 0]
    while len(rows):
        state.write_or_emit(rows, reference[rows, state.emitted[rows] + 1])
        rows = rows[(state.written[rows] < rule.size) & (state.emitted[rows] < targets[rows])]
        state.read(rows)
    return state


def roll_out(
    network: Translator, rule: MemoryRule, source: EncoderOutput, reference: Tensor, seeds: Seeds
) -> tuple[Tensor, Tensor]:
    """References (batch, length), from start to end and padded, to mixed tokens and their flags (batch, longer)."""
    if not rule.size:
        return reference, torch.zeros_like(reference, dtype=torch.bool)
    targets = reference.count_nonzero(1) - 1
    state = _write(network, rule, source, reference, targets, seeds)
    # The reference fills, in order, every place that memory has not taken.
    flags = state.flags[:, : int((targets + 1 + state.written).max())].clone()
    index = (~flags).cumsum(1) - 1
    filled = reference.gather(1, index.clamp(0, reference.shape[1] - 1)).masked_fill(index >= reference.shape[1], PAD)
    return torch.where(flags, state.tokens[:, : flags.shape[1]], filled), flags


def mixed_hidden(network: Translator, rule: MemoryRule, source: EncoderOutput, tokens: Tensor, flags: Tensor) -> Tensor:
    """One pass over whole sequences, to (batch, length, width)."""
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    return network.decode(source, tokens, flags, positions, rule.sees(positions[:, None], positions))


def reference_loss(
    network: Translator, rule: MemoryRule, source: EncoderOutput, tokens: Tensor, flags: Tensor, smoothing: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The summed loss and nats, at just the positions that a reference token follows."""
    hidden = mixed_hidden(network, rule, source, tokens[:, :-1], flags[:, :-1])
    counted = ~flags[:, 1:] & (tokens[:, 1:] != PAD)
    counted[:, : rule.lead] = False  # The start token that follows leading slots is given, not predicted.
    places = counted.flatten().nonzero()[:, 0]
    return cross_entropy(
        hidden.flatten(0, 1).index_select(0, places),
        network.output.weight,
        network.output.bias,
        tokens[:, 1:].flatten()[places],
        smoothing,
    )
