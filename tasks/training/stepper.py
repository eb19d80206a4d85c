"""One optimiser step over a global batch, and one pass over the validation data."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from models.allocator import keep_freed_memory
from models.precision import without_tf32
from tasks.training.settings import Training
from tasks.training.team import Team
from tasks.training.trainee import Batch, Trainee, seed_from


class Stepper:
    def __init__(self, trainee: Trainee, settings: Training, team: Team) -> None:
        keep_freed_memory()
        # Adam's averages for rare tokens decay into denormal numbers, on which a CPU is many times slower.
        torch.set_flush_denormal(True)
        self._trainee = trainee.to(team.device, torch.float64 if settings.precision == "float64" else torch.float32)
        self._settings = settings
        self._team = team
        self._at_once = settings.micro_batch_size or trainee.rows_at_once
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
            if team.workers > 1
            else None
        )

    def _precision(self) -> AbstractContextManager[Any]:
        return torch.autocast(self._team.device.type, torch.bfloat16, enabled=self._settings.precision == "bfloat16")

    def _seed(self, *place: object) -> None:
        seed = seed_from(self._settings.seed, *place)
        if self._team.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        torch.default_generator.manual_seed(seed)

    def _no_sums(self) -> Tensor:
        return torch.zeros(1 + len(self._trainee.counts), dtype=torch.float64, device=self._team.device)

    @without_tf32()
    def accumulate(self, batch: Batch, step: int) -> Tensor:
        """Leave the gradient of the batch's mean loss in the parameters. Returns this worker's nats and counts."""
        if not self._trainee.training:
            self._trainee.train()
        self.optimizer.zero_grad()
        parts, sums = self._team.parts(len(batch.examples), self._at_once), self._no_sums()
        # DDP averages over the workers. One that has no rows must still take part, so it runs a row at weight 0.
        weight = self._team.workers / batch.tokens if parts else 0.0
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
                for rows in self._team.parts(len(batch.examples), self._at_once):
                    sums += self._trainee(batch, rows)[1]
        return [sum(batch.tokens for batch in batches), *self._team.total(sums).tolist()]
