"""One worker's place among the workers of a training."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class Team:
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
