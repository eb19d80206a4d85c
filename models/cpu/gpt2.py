"""Faster ways on a CPU to compute what GPT-2's blocks compute. The results differ by rounding alone."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.pytorch_utils import Conv1D

TRAINING_ATTENTION = "causal_blocks"
QUERY_BLOCK = 64
CACHED_VALUES = 96 << 10
"""For each thread. Two float32 tensors of this size fit in a core's second-level cache."""

# GELU's tanh form is x * sigmoid(x * (_LINEAR + _CUBIC * x**2)).
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = 0.044715 * _LINEAR


def _suits(values: Tensor) -> bool:
    """In half precision, torch's own kernels round less often than these would."""
    exact = values.dtype.itemsize >= 4 and not torch.is_autocast_enabled("cpu")
    return values.device.type == "cpu" and exact and not torch.compiler.is_compiling()


class _FeedForward(GPT2MLP):
    """Without gradients, bias and GELU overwrite the first product, in pieces that stay in the cache."""

    def forward(self, hidden_states: Any) -> Any:
        is_plain = type(self.c_fc) is Conv1D and not self.c_fc._forward_hooks  # An adapter or a hook must be run.
        if torch.is_grad_enabled() or not (is_plain and _suits(hidden_states)):
            return super().forward(hidden_states)
        wide = hidden_states.flatten(0, -2) @ self.c_fc.weight
        linear = wide.new_tensor(_LINEAR)
        for part in wide.split(max(1, CACHED_VALUES * torch.get_num_threads() // wide.shape[1])):
            part += self.c_fc.bias
            part *= torch.addcmul(linear, part, part, value=_CUBIC).mul_(part).sigmoid_()
        return self.dropout(self.c_proj(wide)).view(hidden_states.shape)


def fuse_activations(model: nn.Module) -> None:
    """GPT-2 spells its GELU out in eight operations; torch has the same function as one."""
    for module in model.modules():
        for name, child in module.named_children():
            if isinstance(child, NewGELUActivation | FastGELUActivation):
                setattr(module, name, nn.GELU(approximate="tanh"))
                if type(module) is GPT2MLP:
                    module.__class__ = _FeedForward


def _attend_causally(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: Any, *, dropout: float, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """For whole texts without padding: (batch, heads, length, width) each, to (batch, length, heads, width).

    With dropout, a CPU has no fused attention, and torch works out the masked half of the scores too. This draws the
    same dropout mask, and gives each block of queries only the keys up to its end.
    """
    if not (dropout and _suits(query)):
        return sdpa_attention_forward(module, query, key, value, mask, dropout=dropout, scaling=scaling)
    length = query.shape[2]
    kept = query.new_empty(*query.shape[:3], length).bernoulli_(1 - dropout)
    future = query.new_full((length, length), -torch.inf).triu_(1)
    key, value = key.contiguous(), value.contiguous()
    outputs, start = [], 0
    for block in (query * scaling).split(QUERY_BLOCK, 2):
        end = start + block.shape[2]
        shares = (block @ key[:, :, :end].mT).add_(future[start:end, :end]).softmax(-1)
        outputs.append(((shares * kept[:, :, start:end, :end]) @ value[:, :, :end]).transpose(1, 2))
        start = end
    return torch.cat(outputs, 1).div_(1 - dropout), None


AttentionInterface.register(TRAINING_ATTENTION, _attend_causally)
