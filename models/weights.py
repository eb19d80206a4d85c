"""Saves and loads a network's parameters as safetensors. A tied matrix is stored once, under its first name."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

WEIGHTS_FILE = "model.safetensors"


def save_weights(network: nn.Module, folder: Path) -> None:
    tensors = {name: parameter.detach().contiguous() for name, parameter in network.named_parameters()}
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})


@torch.no_grad()
def load_weights(network: nn.Module, folder: Path) -> None:
    tensors = load_file(folder / WEIGHTS_FILE)
    for name, parameter in network.named_parameters():
        parameter.copy_(tensors[name])
