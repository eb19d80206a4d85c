"""One optimiser step over a global batch, by DDP or FSDP among several workers; and the state that it leaves."""

import json
from contextlib import AbstractContextManager, nullcontext
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from models.awd_lstm import without_tf32
from models.weights import placed_like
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


def _sharded(trainee: Trainee, group: ProcessGroup) -> Trainee:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(group.device.type, (group.workers,))
    for module in (*trainee.sharded, trainee):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return trainee


class Stepper:
    def __init__(self, trainee: Trainee, settings: Training, group: ProcessGroup) -> None:
        self._is_sharded = bool(trainee.sharded) and group.workers > 1
        trainee.to(torch.float64 if settings.precision == "float64" else torch.float32)
        self._trainee = _sharded(trainee, group) if self._is_sharded else trainee.to(group.device)
        self._settings = settings
        self._group = group
        self.at_once = settings.micro_batch_size or trainee.rows_at_once
        self._parameters = [parameter for parameter in trainee.parameters() if parameter.requires_grad]
        spared = [each for each in self._parameters if each.dim() < 2 and settings.weight_decay_on == "matrices"]
        decayed = [each for each in self._parameters if each.dim() > 1 or not spared]
        groups: list[dict[str, Any]] = [{"params": decayed}, {"params": spared, "weight_decay": 0.0}]
        self.optimizer = torch.optim.Adam(
            groups,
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
            if group.workers > 1 and not self._is_sharded
            else None
        )

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._group.device.type, torch.bfloat16, enabled=self._settings.precision == "bfloat16")

    def _seed(self, *place: object) -> None:
        seed = seed_from(self._settings.seed, *place)
        if self._group.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        torch.default_generator.manual_seed(seed)

    def _parts(self, batch: Batch, *, at_least: int) -> list[tuple[slice, bool]]:
        """This worker's micro-batches, and whether each counts. One that must take part runs a row at weight 0."""
        parts = self._group.parts(len(batch.examples), self.at_once)
        if self._is_sharded:
            at_least = len(replace(self._group, rank=0).parts(len(batch.examples), self.at_once))
        return [(rows, True) for rows in parts] + [(slice(0, 1), False)] * (at_least - len(parts))

    def _no_sums(self) -> Tensor:
        return torch.zeros(1 + len(self._trainee.counts), dtype=torch.float64, device=self._group.device)

    @without_tf32()
    def accumulate(self, batch: Batch, step: int) -> Tensor:
        """Leave the gradient of the batch's mean loss in the parameters. Returns this worker's nats and counts."""
        if not self._trainee.training:
            self._trainee.train()
        self.optimizer.zero_grad()
        parts, sums = self._parts(batch, at_least=1), self._no_sums()
        for number, (rows, counts) in enumerate(parts, 1):
            self._seed(step, rows.start)
            with self._shared.no_sync() if self._shared and number < len(parts) else nullcontext():
                with self._precision():
                    loss, counted = (self._shared or self._trainee)(batch, rows)
                # Gradients are averaged over workers.
                (loss * (counts * self._group.workers / batch.tokens)).backward()
            sums += counts * counted.detach()
        return sums

    def update(self, rate: float) -> None:
        if self._settings.clip:
            nn.utils.clip_grad_norm_(self._parameters, self._settings.clip, foreach=True)
        for group in self.optimizer.param_groups:
            group["lr"] = rate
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
                for rows, counts in self._parts(batch, at_least=0):
                    sums += counts * self._trainee(batch, rows)[1]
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


def optimizer_state(network: nn.Module, optimizer: Optimizer, carried: dict[str, Tensor]) -> dict[str, Tensor]:
    moments = {
        f"{kind}/{name}": value
        for name, parameter in network.named_parameters()
        for kind, value in optimizer.state.get(parameter, {}).items()
    }
    # The buffers that are no part of the weights can change in training all the same.
    persistent = network.state_dict()
    buffers = {f"buffer/{name}": each for name, each in network.named_buffers() if name not in persistent}
    return moments | buffers | {f"carried/{name}": value for name, value in carried.items()}


def save_state(folder: Path, state: TrainingState, tensors: dict[str, Tensor]) -> None:
    save_file(tensors, folder / "optimizer.safetensors")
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
            own = value.to(parameter.device, copy=True) if kind == "step" else placed_like(value, parameter)
            optimizer.state[parameter][kind] = own
        elif state.batch:
            carried[name].copy_(value)
    return state
