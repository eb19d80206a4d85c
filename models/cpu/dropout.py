"""Dropout that is cheap on a CPU, where torch spends more on drawing a mask than on the layer around it."""

import torch
from torch import Tensor, nn

_LEVELS = 1 << 16


def dropout(values: Tensor, rate: float, training: bool) -> Tensor:
    """As `torch.nn.functional.dropout`. On a CPU one 64-bit draw decides four values, at the rate's nearest 1/65536."""
    if not training or not rate or values.device.type != "cpu" or torch.compiler.is_compiling():
        return torch.nn.functional.dropout(values, rate, training)
    dropped, count = min(round(rate * _LEVELS), _LEVELS - 1), values.numel()
    draws = torch.empty(-(-count // 4), dtype=torch.int64).random_(-(1 << 63), None).view(torch.int16)[:count]
    kept = draws.ge_(dropped - _LEVELS // 2).to(values.dtype).mul_(_LEVELS / (_LEVELS - dropped))
    return values * kept.view(values.shape)


class _Dropout(nn.Dropout):
    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, self.training)


def replace_dropouts(network: nn.Module) -> None:
    for module in network.modules():
        for name, child in module.named_children():
            if type(child) is nn.Dropout:
                setattr(module, name, _Dropout(child.p))
