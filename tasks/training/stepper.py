"""One optimiser step over a global batch, with DDP where there are several workers; and the state that it leaves."""

import json
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from models.awd_lstm import without_tf32
from tasks.training.settings import Training
from tasks.training.trainee import Batch, Trainee, seed_from


@dataclass(frozen=True)
class ProcessGroup:
    """One worker's place among the workers of a training."""

    rank: int
    workers: int
    device: torch.device

    def share(self, rows: int) -> slice:
        """This worker's rows of a batch. It has none where there are fewer rows than workers."""
        return slice(-(-rows * self.rank // self.workers), -(-rows * (self.rank + 1) // self.workers))

    def parts(self, rows: int, at_once: int) -> list[slice]:
        share = self.share(rows)
        return [slice(start, min(start + at_once, share.stop)) for start in range(share.start, share.stop, at_once)]

    def total(self, values: Tensor) -> Tensor:
        """The sum over all workers, in place."""
        if self.workers > 1:
            dist.all_reduce(values)
        return values

    def assemble(self, rows: Tensor) -> Tensor:
        """A tensor of which each worker has kept its own share up to date, with every share as its owner has it."""
        own, share = torch.zeros_like(rows), self.share(len(rows))
        own[share] = rows[share]
        return self.total(own)


class Stepper:
    def __init__(self, trainee: Trainee, settings: Training, group: ProcessGroup) -> None:
        self._trainee = trainee.to(group.device, torch.float64 if settings.precision == "float64" else torch.float32)
        self._settings = settings
        self._group = group
        self.at_once = settings.micro_batch_size or trainee.rows_at_once
        self._parameters = [parameter for parameter in trainee.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.Adam(
            self._parameters,
            betas=(settings.betas[0], settings.betas[1]),
            eps=settings.epsilon,
            weight_decay=settings.weight_decay,
            decoupled_weight_decay=settings.optimizer == "adamw",
            fused=True,
        )
        if settings.compile:
            trainee.compile_network()
        # Looking for unused parameters also keeps DDP from regrouping its buckets after the first step, which would
        # make a resumed run add the workers' gradients in another order.
        self._shared = (
            DistributedDataParallel(trainee, find_unused_parameters=True, broadcast_buffers=False)
            if group.workers > 1
            else None
        )

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._group.device.type, torch.bfloat16, enabled=self._settings.precision == "bfloat16")

    def _seed(self, *place: object) -> None:
        seed = seed_from(self._settings.seed, *place)
        if self._group.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        torch.default_generator.manual_seed(seed)

    def _no_sums(self) -> Tensor:
        return torch.zeros(1 + len(self._trainee.counts), dtype=torch.float64, device=self._group.device)

    @without_tf32()
    def accumulate(self, batch: Batch, step: int) -> Tensor:
        """Leave the gradient of the batch's mean loss in the parameters. Returns this worker's nats and counts."""
        if not self._trainee.training:
            self._trainee.train()
        self.optimizer.zero_grad()
        parts, sums = self._group.parts(len(batch.examples), self.at_once), self._no_sums()
        # DDP averages over the workers. One that has no rows must still take part, so it runs a row at weight 0.
        weight = self._group.workers / batch.tokens if parts else 0.0
        for rows in parts or [slice(0, 1)]:
            self._seed(step, rows.start)
            waits = self._shared is not None and bool(parts) and rows != parts[-1]
            with self._shared.no_sync() if self._shared and waits else nullcontext():
                with self._precision():
                    loss, counted = (self._shared or self._trainee)(batch, rows)
                (loss * weight).backward()
            if parts:
                sums += counted.detach()
        return sums

    def update(self, rate: float) -> None:
        if self._settings.clip:
            nn.utils.clip_grad_norm_(self._parameters, self._settings.clip, foreach=True)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        for buffer in self._trainee.network.buffers() if self._shared else ():
            dist.broadcast(buffer, 0)  # Only rank 0's are saved, so all go on from those.

    @torch.no_grad()
    @without_tf32()
    def validate(self) -> list[float]:
        """The tokens, nats and counts of the validation data, over all workers."""
        self._trainee.eval()
        batches, sums = self._trainee.validation_batches(), self._no_sums()
        with self._precision():
            for batch in batches:
                for rows in self._group.parts(len(batch.examples), self.at_once):
                    sums += self._trainee(batch, rows)[1]
        return [sum(batch.tokens for batch in batches), *self._group.total(sums).tolist()]


@dataclass
class TrainingState:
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
    folder: Path, state: TrainingState, network: nn.Module, optimizer: Optimizer, carried: dict[str, Tensor]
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
    save_counters(folder, state)


def save_counters(folder: Path, state: TrainingState) -> None:
    (folder / "progress.json").write_text(json.dumps(asdict(state)), encoding="utf-8")


def load_state(folder: Path, network: nn.Module, optimizer: Optimizer, carried: dict[str, Tensor]) -> TrainingState:
    state = TrainingState(**json.loads((folder / "progress.json").read_text(encoding="utf-8")))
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
        elif state.batch:
            carried[name].copy_(value)
    return state
