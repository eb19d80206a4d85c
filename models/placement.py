"""Puts a network on one device, or if it does not fit there, spreads its layers over several GPUs."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

USABLE = 0.8
"""The share of a GPU's free memory that weights may take. The rest is for activations."""


def layers_by_gpu(network: nn.Module, room: Mapping[int, int]) -> dict[str, int] | None:
    """For each module a GPU, given the bytes that each may hold. None if the first holds all, or nothing would do."""
    from accelerate import infer_auto_device_map

    whole = list(getattr(network, "_no_split_modules", None) or ())
    layout: dict[str, Any] = infer_auto_device_map(network, dict(room), whole)
    return layout if len({*layout.values()}) > 1 and {*layout.values()} <= room.keys() else None


def place(network: nn.Module, devices: Sequence[str]) -> nn.Module:
    gpus = [torch.device(device).index for device in devices] if len(devices) > 1 else []
    if gpus and (
        layout := layers_by_gpu(network, {gpu: int(USABLE * torch.cuda.mem_get_info(gpu)[0]) for gpu in gpus})
    ):
        from accelerate import dispatch_model

        print(f"The model is spread over {len({*layout.values()})} GPUs.")
        spread: nn.Module = dispatch_model(network, dict(layout))
        return spread
    return network.to(devices[0])
