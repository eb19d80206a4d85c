"""A transformer that reads a text in segments, and carries a few vectors or tokens from each to the next.

With vectors it is the Recurrent Memory Transformer of Bulatov, Kuratov and Burtsev (2022). The memory stands before a
segment, to be read, and after it, where the outputs are the next segment's memory.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from models.pretrained import INITIAL_MEMORY, MEMORY_SETTINGS, logits_from


@dataclass(frozen=True)
class SegmentRule:
    segment: int
    size: int
    content: Literal["vectors", "tokens"] = "vectors"
    unroll: int | None = None


def add_memory(model: Any, rule: SegmentRule) -> None:
    """The rule goes into the model's config, and the first segment's memory among its parameters."""
    setattr(model.config, MEMORY_SETTINGS, asdict(rule))
    if (own := getattr(model, INITIAL_MEMORY, None)) is None or len(own) != rule.size:
        table = model.get_input_embeddings().weight.detach()
        model.register_parameter(INITIAL_MEMORY, nn.Parameter(torch.randn(rule.size, table.shape[1]) * table.std()))
    getattr(model, INITIAL_MEMORY).requires_grad_()


def rule_of(model: Any) -> SegmentRule | None:
    settings = getattr(model.config, MEMORY_SETTINGS, None)
    return SegmentRule(**settings) if settings else None


def segments(
    model: Any, rule: SegmentRule, tokens: Tensor, lengths: Tensor | None = None, control: str | None = None
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """For each segment of (batch, length): its outputs (batch, segment, width), and the tokens that it read as memory.

    Counted back from a row's last segment by its `lengths`, gradients are cut after every `unroll` crossings. Under the
    control `hidden` each segment reads the first one's memory. Under `swapped`, the batch's first half reads the memory
    of its second.
    """
    embed, initial = model.get_input_embeddings(), getattr(model, INITIAL_MEMORY).expand(len(tokens), -1, -1)
    parts, memory, written = embed(tokens).split(rule.segment, 1), initial, None
    for number, part in enumerate(parts, 1):
        writes = bool(rule.size) and number < len(parts) and control != "hidden"
        inputs = torch.cat([memory, part, *[memory] * writes], 1)
        outputs = model.base_model(inputs_embeds=inputs, use_cache=False).last_hidden_state
        yield outputs[:, rule.size : rule.size + part.shape[1]], written
        if not writes:
            continue
        memory = outputs[:, -rule.size :].to(part.dtype)
        if control == "swapped":
            memory = memory[len(tokens) // 2 :].repeat(2, 1, 1)
        if rule.content == "tokens":
            with torch.no_grad():
                written = logits_from(model, memory.flatten(0, 1)).argmax(1).view(len(tokens), -1)
            memory = embed(written)
        if rule.unroll is not None and lengths is not None:
            is_cut = ((lengths - 1) // rule.segment + 1 - number) % (rule.unroll + 1) == 0
            memory = torch.where(is_cut[:, None, None], memory.detach(), memory)
