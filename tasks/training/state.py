"""All that a training has to save in order to go on exactly."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.optim import Optimizer


@dataclass
class Progress:
    step: int = 0
    epoch: int = 0
    """Whole epochs done."""
    batch: int = 0
    """Batches done of the next one."""
    tokens: int = 0
    since_log: list[float] = field(default_factory=list)
    """Summed tokens, nats and counts since the last point of the curve."""
    since_validation: list[float] = field(default_factory=list)
    first_loss: float | None = None
    recent_loss: float | None = None
    """A moving average over about five steps."""
    best_loss: float | None = None
    best_step: int | None = None
    misses: int = 0
    """Validations since the best one."""
    history: list[dict[str, Any]] = field(default_factory=list)
    kept: list[dict[str, Any]] = field(default_factory=list)
    snapshots: dict[str, dict[str, str]] = field(default_factory=dict)
    """By step, the SHA-256 of each file of the weights that are kept. Only rank 0 knows them."""


def save_state(
    folder: Path, progress: Progress, network: nn.Module, optimizer: Optimizer, carried: dict[str, Tensor]
) -> None:
    moments = {
        f"{kind}/{name}": value.contiguous()
        for name, parameter in network.named_parameters()
        for kind, value in optimizer.state.get(parameter, {}).items()
    }
    # The buffers that are no part of the weights can change in training all the same.
    persistent = network.state_dict()
    buffers = {f"buffer/{name}": each.contiguous() for name, each in network.named_buffers() if name not in persistent}
    save_file(
        moments | buffers | {f"carried/{name}": value for name, value in carried.items()},
        folder / "optimizer.safetensors",
    )
    save_progress(folder, progress)


def save_progress(folder: Path, progress: Progress) -> None:
    (folder / "progress.json").write_text(json.dumps(asdict(progress)), encoding="utf-8")


def load_state(folder: Path, network: nn.Module, optimizer: Optimizer, carried: dict[str, Tensor]) -> Progress:
    progress = Progress(**json.loads((folder / "progress.json").read_text(encoding="utf-8")))
    parameters = dict(network.named_parameters())
    for key, value in load_file(folder / "optimizer.safetensors").items():
        kind, name = key.split("/", 1)
        if kind == "buffer":
            network.get_buffer(name).copy_(value)
        elif kind != "carried":
            parameter = parameters[name]
            optimizer.state[parameter][kind] = value.to(
                parameter.device, value.dtype if kind == "step" else parameter.dtype, copy=True
            )
        elif progress.batch:
            carried[name].copy_(value)
    return progress
