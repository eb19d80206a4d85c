"""Saves and loads a network's parameters and buffers as safetensors. A tied matrix is stored once."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

WEIGHTS_FILE = "model.safetensors"


def tensors_of(network: nn.Module) -> dict[str, Tensor]:
    persistent = network.state_dict()
    buffers = {name: buffer for name, buffer in network.named_buffers() if name in persistent}
    return {**dict(network.named_parameters()), **buffers}


def gathered(tensors: Mapping[str, Any]) -> dict[str, Tensor]:
    """Whole. Where FSDP has sharded them, every worker has to call this."""
    return {
        name: each.detach().full_tensor().cpu() if hasattr(each, "placements") else each.detach().contiguous()
        for name, each in tensors.items()
    }


def placed_like(whole: Tensor, tensor: Any) -> Tensor:
    """A copy in a tensor's type and on its device; or this worker's shard of it."""
    copy = whole.to(tensor.device, tensor.dtype, copy=True)
    if not hasattr(tensor, "placements"):
        return copy
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(copy, tensor.device_mesh, tensor.placements, src_data_rank=None)


def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})


@torch.no_grad()
def load_tensors(tensors: Mapping[str, Tensor], path: Path, *others: Path) -> None:
    """From several files, their mean."""
    saved = load_file(path)
    for count, other in enumerate(map(load_file, others), 2):
        saved = {name: each.lerp(other[name], 1 / count) for name, each in saved.items()}
    for name, tensor in tensors.items():
        if name not in saved or saved[name].shape != tensor.shape:
            raise ValueError(f"the saved weights have no {name} of the shape {list(tensor.shape)}")
        tensor.copy_(placed_like(saved[name], tensor))


def load_weights(network: nn.Module, *folders: Path) -> None:
    load_tensors(tensors_of(network), *(folder / WEIGHTS_FILE for folder in folders))
