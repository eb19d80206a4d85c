"""The weights that a training keeps, and how another step chooses among them."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

from pydantic import NonNegativeInt, model_validator

from orchestrator import Input, InputError, Params
from tasks.training.settings import Training

INDEX = "weights/index.json"


class Moment(Params):
    epoch: NonNegativeInt | None = None
    step: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _one_of_them(self) -> Self:
        if (self.epoch is None) == (self.step is None):
            raise InputError("give either `epoch` or `step`.")
        return self


Checkpoint = Literal["best", "last", "all"] | Moment


@dataclass(frozen=True)
class Snapshot:
    folder: Path
    columns: dict[str, int]
    """Where there are several: the step and the number of whole epochs at which this one was taken."""


def weights_at(output: Path, step: int) -> Path:
    return output / "weights" / f"step-{step}"


def check_kept(training: Training, wanted: Checkpoint) -> None:
    if not isinstance(wanted, Moment):
        return
    unit, number = ("epoch", wanted.epoch) if wanted.step is None else ("step", wanted.step)
    kept = (
        [*training.keep.epochs, training.epochs] if wanted.step is None else [*training.keep.steps, training.max_steps]
    )
    if number not in kept:
        raise InputError(
            f"the training does not keep {unit} {number}; give it `keep: {{{unit}s: [{number}]}}`.", field="checkpoint"
        )


def choose(training: Input, wanted: Checkpoint) -> list[Snapshot]:
    index = json.loads((training.folder / INDEX).read_text(encoding="utf-8"))
    if wanted == "all":
        return [
            Snapshot(weights_at(training.folder, each["step"]), {"step": each["step"], "epoch": each["epoch"]})
            for each in index["kept"]
        ]
    if isinstance(wanted, str):
        return [Snapshot(weights_at(training.folder, index[wanted]), {})]
    for each in index["kept"]:
        if each["step"] == wanted.step or (each["ends_epoch"] and each["epoch"] == wanted.epoch):
            return [Snapshot(weights_at(training.folder, each["step"]), {})]
    last = index["kept"][-1]
    raise InputError(
        f"the training ended at step {last['step']}, after {last['epoch']} whole epochs, without the snapshot that "
        "`checkpoint` asks for; use best or last."
    )
