"""The parameters that every training has, and how another step chooses among the weights that it keeps."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from orchestrator import Input, InputError, Params, TrainingTask, Unkeyed, fingerprint, read_table
from tasks.fields import Probability, Seed, Several, or_its_kind

ScheduleKind = Literal["constant", "inverse-sqrt", "cosine", "steps"]
FORMER_LOSS_CAP = 87.3
NOT_INHERITED = ("continue_from", "epochs", "max_steps", "keep")


class Schedule(Params):
    kind: ScheduleKind = "constant"
    """After the warm-up the rate stays, falls with the root of the step, falls to 0 along a cosine, or drops."""
    warmup: NonNegativeInt | Literal["auto"] = 0
    """Steps in which the rate rises. A pretrained model has `auto`: a tenth of an epoch, up to 100."""
    epochs: Several[PositiveInt] = []
    """For `steps`: the rate drops once this many epochs are over."""
    factor: PositiveFloat = 0.1
    """For `steps`: what each drop multiplies the rate by."""

    @model_validator(mode="after")
    def _epochs_go_with_steps(self) -> Self:
        if (self.kind == "steps") != bool(self.epochs):
            raise InputError("`epochs` goes with `kind: steps`, which needs it.")
        return self

    def inapplicable(self) -> list[str]:
        return [] if self.kind == "steps" else ["factor"]

    def scale(self, step: int, epochs_over: int, total_steps: int, warmup: int) -> float:
        """The share of the learning rate that a step uses. Steps count from 1."""
        if step < warmup:
            return step / warmup
        match self.kind:
            case "inverse-sqrt":
                return math.sqrt(max(warmup, 1) / step)
            case "cosine":
                return (1 + math.cos(math.pi * (step - warmup) / (total_steps + 1 - warmup))) / 2
        return self.factor ** sum(epochs_over >= epoch for epoch in self.epochs)


class Keep(Params):
    steps: Several[NonNegativeInt] = []
    """Keep the weights after these steps; 0 is the initialised model."""
    epochs: Several[NonNegativeInt] = []
    """Keep the weights after these epochs."""


class Sizes(NamedTuple):
    """A language model's. None for what is not known before it is loaded; 0 heads if it has no attention."""

    layers: int | None = None
    heads: int | None = None
    context: int | None = None


class Training(TrainingTask):
    continue_from: Input | None = None
    """An earlier training. This one takes over its weights, its optimiser's state, and every parameter not given here
    except `epochs`, `max_steps` and `keep`."""
    epochs: NonNegativeInt = 10
    """In total, those of `continue_from` included. 0 gives the initialised model."""
    max_steps: NonNegativeInt | None = None
    """Stop after this many steps in total, even within an epoch."""
    batch_size: PositiveInt = 16
    """Examples in a step, over all workers."""
    seed: Seed = 0
    """Decides the initial weights, the order of the data and every random draw."""
    precision: Literal["float32", "bfloat16", "float64"] = "float32"
    """With bfloat16, products are computed in it while the weights stay in float32."""
    learning_rate: PositiveFloat = 3e-4
    """Adam's rate at the end of the warm-up."""
    schedule: Annotated[Schedule, or_its_kind(Schedule)] = Schedule()
    """How the rate changes."""
    betas: Annotated[list[Probability], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    """Adam's two decay rates."""
    epsilon: PositiveFloat = 1e-8
    """Adam's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    weight_decay_on: Literal["all", "matrices"] = "all"
    """`matrices` spares norms and biases."""
    optimizer: Literal["adam", "adamw"] = "adam"
    """adam adds the weight decay to the gradient; adamw applies it apart."""
    clip: NonNegativeFloat = 1.0
    """The largest norm of the gradient; 0 for no clipping."""
    validate_every: PositiveInt | None = None
    """Validate every so many steps, and not after each epoch. The last step is always validated."""
    patience: PositiveInt | None = None
    """Stop after this many validations in a row without a new best."""
    keep: Keep = Keep()
    """Snapshots to keep beside the best and the last weights."""
    micro_batch_size: Annotated[PositiveInt | None, Unkeyed] = None
    """Examples that a worker handles at once, with gradients accumulated. Lower it if memory runs out."""
    checkpoint_seconds: Annotated[PositiveFloat, Unkeyed] = 300.0
    """The longest time between checkpoints. There is also one after each epoch."""
    compile: Annotated[bool, Unkeyed] = False
    """Use `torch.compile`."""

    fixed: ClassVar[tuple[str, ...]] = ("corpus", "model")
    """What cannot change from `continue_from`."""
    batching: ClassVar[tuple[str, ...]] = ("batch_size",)
    """What cannot change within an epoch."""

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, given: Any) -> Any:
        """Filled in here, so that the key holds the values in force, however they were arrived at."""
        if not isinstance(given, dict) or not isinstance(given.get("continue_from"), Input):
            return given
        earlier = given["continue_from"].params
        if type(earlier) is not cls:
            raise InputError(
                f"expected a step of this same task, but it runs {earlier.__task__.name}.", field="continue_from"
            )
        inherited = {name: value for name, value in earlier if name not in NOT_INHERITED}
        return inherited | {name: value for name, value in given.items() if value is not None or name not in inherited}

    @property
    def earlier(self) -> Self | None:
        params: Any = self.continue_from.params if self.continue_from else None
        return params  # type: ignore[no-any-return]

    def lineage(self) -> list[Self]:
        """This training and those that it continues."""
        return [self, *(self.earlier.lineage() if self.earlier else [])]

    @model_validator(mode="after")
    def _within_reach(self) -> Self:
        first = 0
        if earlier := self.earlier:
            for name in self.fixed:
                if fingerprint(getattr(self, name, None)) != fingerprint(getattr(earlier, name, None)):
                    raise InputError(
                        "this is taken over from `continue_from` and cannot change; remove it.", field=name
                    )
            first = 0 if earlier.max_steps is not None or earlier.patience else earlier.epochs
            if self.epochs < first:
                raise InputError(
                    f"this counts in total, and `continue_from` already has {first}; raise it.", field="epochs"
                )
            for name in self.batching if earlier.max_steps is not None or earlier.patience else ():
                if getattr(self, name) != getattr(earlier, name):
                    raise InputError(
                        "`continue_from` may end within an epoch, whose batches have to stay; remove it.", field=name
                    )
        if outside := [epoch for epoch in self.keep.epochs if not first <= epoch <= self.epochs]:
            raise InputError(
                f"epoch {outside[0]} is not among this training's {first} to {self.epochs}; remove it.",
                field="keep.epochs",
            )
        return self

    def check(self) -> None:
        if not (self.continue_from and (earlier := self.earlier)):
            return
        if self.continue_from.is_done:
            if not (self.continue_from.folder / "state" / "optimizer.safetensors").exists():
                raise InputError(
                    "`gc` dropped its optimiser's state; redo that step with --force.", field="continue_from"
                )
            last = self.continue_from.table("history").to_pylist()[-1]
            start, how = last["step"], "ended at"
        elif earlier.patience:
            return
        else:
            start, how = (
                (earlier.epochs, "takes at least to") if earlier.max_steps is None else (earlier.max_steps, "runs to")
            )
        for name, step in [("max_steps", self.max_steps), *(("keep.steps", step) for step in self.keep.steps)]:
            if step is not None and step < start:
                raise InputError(f"this counts in total, and `continue_from` {how} step {start}; raise it.", field=name)

    def flaw_in(self, result: Path) -> str | None:
        last = read_table(result, "history").to_pylist()[-1]
        diverged = max(last.get("train_loss") or 0, last.get("valid_loss") or 0) > FORMER_LOSS_CAP / 2
        return "capped the loss of this training, which diverged" if diverged else None

    def history_so_far(self, logged: list[dict[str, Any]]) -> list[dict[str, Any]]:
        curve = ("loss", "learning_rate", "tokens_per_second")
        rows = [{name: row[name] for name in row if name not in curve} for row in logged if "epoch" in row]
        return [row | {"epoch": int(row["epoch"])} for row in rows] or logged

    def inapplicable(self) -> list[str]:
        return [] if self.weight_decay else ["optimizer", "weight_decay_on"]

    def sizes(self) -> Sizes | None:
        """None unless it trains a language model."""
        return None

    def describe(self) -> str:
        """The model, for a report."""
        return "a model of your own"

    def warmup_steps(self, epoch_steps: int) -> int:
        return min(math.ceil(epoch_steps / 10), 100) if self.schedule.warmup == "auto" else self.schedule.warmup

    def starts_trained(self) -> bool:
        """Whether the model is validated before its first step, so that `best` can be the one that it started as."""
        return False

    def validates_once(self) -> bool:
        """Whether the best weights are sure to be the last."""
        steps = self.max_steps if self.max_steps is not None else math.inf
        once = steps <= self.validate_every if self.validate_every else min(steps, self.epochs) <= 1
        return once and not self.continue_from and not self.starts_trained()

    def peak_rate(self, warmup: int) -> float:
        return self.learning_rate

    def cost(self, validation: Mapping[str, float]) -> tuple[float, ...]:
        """The best weights are those for which this is lowest."""
        return (validation["valid_loss"],)

    def has_same_objective(self, earlier: Self) -> bool:
        """Whether an earlier training's validation losses compare with this one's."""
        return True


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
