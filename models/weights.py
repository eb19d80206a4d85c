"""Saves and loads a network's parameters and buffers as safetensors. A tied matrix is stored once."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

WEIGHTS_FILE = "model.safetensors"


def _tensors(network: nn.Module) -> dict[str, Tensor]:
    persistent = network.state_dict()
    buffers = {name: buffer for name, buffer in network.named_buffers() if name in persistent}
    return {**dict(network.named_parameters()), **buffers}


def save_weights(network: nn.Module, folder: Path) -> None:
    tensors = {name: tensor.detach().contiguous() for name, tensor in _tensors(network).items()}
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})


@torch.no_grad()
def load_weights(network: nn.Module, folder: Path) -> None:
    saved = load_file(folder / WEIGHTS_FILE)
    for name, tensor in _tensors(network).items():
        if name not in saved or saved[name].shape != tensor.shape:
            raise ValueError(f"the saved weights have no {name} of the shape {list(tensor.shape)}")
        tensor.copy_(saved[name])
