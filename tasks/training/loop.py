"""The training loop. Every worker runs it in step; rank 0 decides when to save and stop, and alone writes."""

import json
import math
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from models.cpu import tune_process
from models.weights import WEIGHTS_FILE, gathered, load_tensors, save_tensors
from orchestrator import Context, InputError, JobError, checksums_of, first_damaged, staged_folder
from tasks.training.settings import INDEX, Training, choose, weights_at
from tasks.training.stepper import (
    ProcessGroup,
    Stepper,
    TrainingState,
    load_state,
    optimizer_state,
    save_counters,
    save_state,
)
from tasks.training.trainee import Batch, Trainee, seed_from

LOG_EVERY = 10
LARGEST_EXPONENT = math.log(sys.float_info.max)
STATE = "state"


def train(build: Callable[[], Trainee], settings: Training, context: Context) -> None:
    if context.owns_process:
        tune_process(training=True)

    def start() -> _Loop:
        torch.manual_seed(seed_from(settings.seed, "initial weights"))
        return _Loop(build(), settings, context)

    loop = start()
    if lost := loop.run():
        names = ", ".join(f"weights/step-{step}" for step in lost)
        context.note(f"{names} had been deleted or damaged; training was repeated up to there to write it again.")
        start().replay(lost)
    loop.finish()


def _added(sums: list[float], more: list[float]) -> list[float]:
    return [one + other for one, other in zip_longest(sums, more, fillvalue=0.0)]


class _Loop:
    def __init__(self, trainee: Trainee, settings: Training, context: Context) -> None:
        self._trainee = trainee
        self._settings = settings
        self._context = context
        self._group = ProcessGroup(context.rank, context.workers, torch.device(context.device))
        self._stepper = Stepper(trainee, settings, self._group)
        self._writes = context.rank == 0
        self._state = TrainingState()
        self._warmup = settings.warmup_steps(len(trainee.batches(0)))
        self._saved = self._logged = time.monotonic()
        self._tokens_logged = 0
        self._repeated: dict[tuple[str, int], float] = {}
        """The metrics that an earlier attempt logged beyond its checkpoint."""
        self._saved_best: int | None = None
        """The best step as the latest checkpoint has it. A resumed run would need those weights again."""

    def run(self) -> list[int]:
        """Train to the end. Returns the steps whose snapshots should be there, and are not."""
        settings = self._settings
        if checkpoint := self._context.checkpoint:
            self._load_weights(checkpoint)
            self._state = self._load_state(checkpoint)
            self._saved_best = self._state.best_step
            self._say(f"Resuming after step {self._state.step} with {self._group.workers} worker(s).")
        else:
            self._begin()
        self._repeated = self._context.rewind(self._state.step if checkpoint else -1)
        for row in [] if checkpoint else self._state.history:
            self._context.log(_metrics(row), row["step"])
        if not checkpoint:
            self._say(f"{sum(parameter.numel() for parameter in self._trainee.network.parameters()):,} parameters.")
            if self._state.first_loss is None:
                self._state.first_loss = self._trainee.first_loss(self._stepper.at_once)
            if settings.starts_trained() and not self._state.history:
                self._validate()
            self._keep_if_asked()
        state, total = self._state, self._total_steps()
        self._tokens_logged = state.tokens
        while not self._is_over():
            batches = self._trainee.batches(state.epoch)
            for batch in batches[state.batch :]:
                self._step(batch, total, ends_epoch=batch is batches[-1])
                if self._is_over():
                    break
        if 0 < state.step < self._warmup / 2 and not settings.max_steps:
            self._context.note(f"It ended after {state.step} steps, early in its warm-up of {self._warmup}.")
        if missed := [step for step in (settings.max_steps or 0, *settings.keep.steps) if step > state.step]:
            cause = "`epochs`" if state.epoch >= settings.epochs else "`max_steps` or `patience`"
            self._context.note(f"It ended at step {state.step} by {cause}, and never reached step {min(missed)}.")
        if not state.history:
            self._validate()
        self._keep_if_asked(last=True)
        self._checkpoint()  # From here on, a crash cannot need the weights that `finish` drops.
        _require_no_worse(state)
        if state.best_step == 0 < state.step:
            self._context.note("No step improved the validation loss, so `best` is the model that it started from.")
        steps, output = sorted(self._needed_steps()), self._context.folder
        lost = [self._writes and not _is_whole(weights_at(output, n), state.snapshots.get(str(n))) for n in steps]
        agreed = self._group.total(torch.tensor(lost, dtype=torch.float64, device=self._group.device))
        return [step for step, is_lost in zip(steps, agreed.tolist(), strict=True) if is_lost]

    def replay(self, steps: list[int]) -> None:
        """Write these snapshots again. Every draw follows from the seed, so the same steps give the same weights."""
        self._begin()
        state, total = self._state, self._total_steps()
        if state.step in steps:
            self._write_snapshot()
        while state.step < max(steps):
            batches = self._trainee.batches(state.epoch)
            for batch in batches[state.batch :][: max(steps) - state.step]:
                self._update(batch, total, ends_epoch=batch is batches[-1])
                self._context.progress(state.step, max(steps), "repeated steps")
                if state.step in steps:
                    self._write_snapshot()

    def _total_steps(self) -> int:
        total, most = self._state.step - self._state.batch, self._settings.max_steps
        for epoch in range(self._state.epoch, self._settings.epochs):
            total += len(self._trainee.batches(epoch))
            if most is not None and total >= most:
                return most
        return total

    def _is_over(self) -> bool:
        state, settings = self._state, self._settings
        at_limit = settings.max_steps is not None and state.step >= settings.max_steps
        return state.epoch >= settings.epochs or at_limit or state.misses >= (settings.patience or math.inf)

    def _load_weights(self, folder: Path) -> None:
        load_tensors(self._trainee.changes(), folder / self._trainee.resumes_from)

    def _load_state(self, folder: Path) -> TrainingState:
        return load_state(folder, self._trainee.network, self._stepper.optimizer, self._trainee.carried())

    def _begin(self) -> None:
        settings = self._settings
        if settings.continue_from and settings.earlier:
            output = settings.continue_from.folder
            try:
                self._load_weights(choose(settings.continue_from, "last")[0].folder)
            except ValueError as error:
                raise InputError(f"the network is not that of `continue_from` ({error}); keep its sizes.") from None
            state = self._state = self._load_state(output / STATE)
            _require_ahead(settings, state)
            state.kept, state.misses = [], 0
            if not settings.has_same_objective(settings.earlier):
                state.best_loss = state.best_step = None
            elif state.best_step is not None and self._writes:
                with staged_folder(weights_at(self._context.folder, state.best_step)) as folder:
                    shutil.copytree(weights_at(output, state.best_step), folder, dirs_exist_ok=True)
                    state.snapshots = {str(state.best_step): _digests(folder)}

    def _update(self, batch: Batch, total: int, *, ends_epoch: bool) -> tuple[Tensor, float]:
        """Returns this worker's nats and counts, and the learning rate."""
        state, settings, step = self._state, self._settings, self._state.step + 1
        rate = settings.peak_rate(self._warmup) * settings.schedule.scale(step, state.epoch, total, self._warmup)
        own = self._stepper.accumulate(batch, step)
        self._stepper.update(rate * batch.rate_scale)
        state.step, state.tokens = step, state.tokens + batch.tokens
        state.epoch, state.batch = (state.epoch + 1, 0) if ends_epoch else (state.epoch, state.batch + 1)
        return own, rate

    def _step(self, batch: Batch, total: int, *, ends_epoch: bool) -> None:
        own, rate = self._update(batch, total, ends_epoch=ends_epoch)
        state, settings, step = self._state, self._settings, self._state.step
        # Rank 0's two decisions travel with the loss, so that a step needs one exchange beyond the gradients'.
        decisions = (
            [time.monotonic() - self._saved > settings.checkpoint_seconds, self._context.stopping]
            if self._writes
            else [False, False]
        )
        *sums, due, stop = self._group.total(torch.cat([own, own.new_tensor(decisions)])).tolist()
        _require_finite(sums[0], "loss", step)

        loss = sums[0] / batch.tokens
        if state.first_loss is None:  # A training of release 0.2 has its history to go by.
            state.first_loss = next(filter(None, (row["train_loss"] for row in state.history)), loss)
        state.recent_loss = 0.8 * (state.recent_loss or loss) + 0.2 * loss
        state.since_log = _added(state.since_log, [batch.tokens, *sums])
        state.since_validation = _added(state.since_validation, [batch.tokens, *sums])
        self._context.progress(step, total)
        if step % LOG_EVERY == 0:
            self._log_curve(rate)
        if (step % settings.validate_every == 0 if settings.validate_every else ends_epoch) or self._is_over():
            self._validate()
            _require_no_worse(state, tolerance=10)  # Beyond recovery, so the remaining steps would be wasted.
        self._keep_if_asked()
        if (due or stop or ends_epoch) and not self._is_over():
            self._checkpoint()
            if stop:
                self._group.total(own)  # The others wait here, as their end would end rank 0 in mid-write.
                self._context.stop()

    def _figures(self, sums: list[float], prefix: str) -> dict[str, float]:
        tokens, nats, *counts = sums
        figures = {"loss": nats / tokens} | self._trainee.figures(dict(zip(self._trainee.counts, counts, strict=True)))
        return {prefix + name: value for name, value in figures.items()}

    def _log_curve(self, rate: float) -> None:
        state, now = self._state, time.monotonic()
        speed = (state.tokens - self._tokens_logged) / (now - self._logged)
        speed = self._repeated.get(("tokens_per_second", state.step), speed)  # So that the curve stays as it was.
        self._context.log(
            self._figures(state.since_log, "") | {"learning_rate": rate, "tokens_per_second": speed}, state.step
        )
        state.since_log, self._logged, self._tokens_logged = [], now, state.tokens

    def _validate(self) -> None:
        state, sums = self._state, self._stepper.validate()
        row: dict[str, Any] = {"step": state.step, "epoch": state.epoch, "tokens": state.tokens}
        row |= self._figures(state.since_validation, "train_") if state.since_validation else {"train_loss": None}
        if sums[0]:
            row |= self._figures(sums, "valid_")
            _require_finite(row["valid_loss"], "validation loss", state.step)
            if self._trainee.predicts_tokens:
                row["valid_perplexity"] = math.exp(loss) if (loss := row["valid_loss"]) < LARGEST_EXPONENT else math.inf
            for name, score in self._trainee.scores().items():  # Only rank 0 computes them, so all decide alike.
                own = torch.tensor(score() if self._writes else 0, dtype=torch.float64, device=self._group.device)
                row[f"valid_{name}"] = self._group.total(own).item()
            state.misses += 1
            best = next((each for each in state.history if each["step"] == state.best_step), None)
            if best is None or self._settings.cost(row) < self._settings.cost(best):
                state.best_loss, state.best_step, state.misses = row["valid_loss"], state.step, 0
                self._snapshot()
        state.history.append(row)
        state.since_validation = []
        self._context.log(_metrics(row), state.step)
        self._say(
            ", ".join(
                f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in row.items()
            )
        )

    def _keep_if_asked(self, *, last: bool = False) -> None:
        state, keep = self._state, self._settings.keep
        asked = state.step in keep.steps or (state.batch == 0 and state.epoch in keep.epochs)
        if (asked or last) and all(each["step"] != state.step for each in state.kept):
            state.kept.append({"step": state.step, "epoch": state.epoch, "ends_epoch": state.batch == 0})
            self._snapshot()

    def _snapshot(self) -> None:
        self._write_snapshot()
        if self._writes:
            self._drop_unneeded_weights(self._saved_best)

    def _write_snapshot(self) -> None:
        files = self._trainee.snapshot()
        if self._writes:
            with staged_folder(weights_at(self._context.folder, self._state.step)) as folder:
                for name, tensors in files.items():
                    save_tensors(tensors, folder / name)
                self._trainee.describe(folder)
                self._state.snapshots[str(self._state.step)] = _digests(folder)

    def _needed_steps(self) -> set[int]:
        steps = (self._state.best_step, *(each["step"] for each in self._state.kept))
        return {step for step in steps if step is not None}

    def _drop_unneeded_weights(self, also: int | None = None) -> None:
        needed = {f"step-{step}" for step in (*self._needed_steps(), also)}
        for folder in list(self._context.folder.glob("weights/step-*")):
            if folder.name not in needed:
                shutil.rmtree(folder)
                self._state.snapshots.pop(folder.name.removeprefix("step-"), None)

    def _checkpoint(self) -> None:
        carried = {name: self._group.assemble(rows) for name, rows in self._trainee.carried().items()}
        weights = gathered(self._trainee.changes())
        state = gathered(optimizer_state(self._trainee.network, self._stepper.optimizer, carried))
        if self._writes:
            with self._context.saving_checkpoint(self._state.step) as folder:
                save_tensors(weights, folder / self._trainee.resumes_from)
                save_state(folder, self._state, state)
        self._saved, self._saved_best = time.monotonic(), self._state.best_step

    def finish(self) -> None:
        state, output = self._state, self._context.folder
        if not self._writes or (checkpoint := self._context.checkpoint) is None:
            return
        self._drop_unneeded_weights()
        with staged_folder(output / STATE) as folder:
            shutil.copytree(checkpoint, folder, ignore=lambda *_: [self._trainee.resumes_from], dirs_exist_ok=True)
            save_counters(folder, replace(state, snapshots={}))  # An equal training gives equal files.
        steps = {"best": state.step if state.best_step is None else state.best_step, "last": state.step}
        (output / INDEX).write_text(json.dumps(steps | {"kept": state.kept}), encoding="utf-8")
        for name, step in steps.items():
            (output / "weights" / name).unlink(missing_ok=True)
            (output / "weights" / name).symlink_to(weights_at(output, step).name)
        self._context.save("history", state.history)
        self._context.log({"best_valid_loss": state.best_loss}, state.step)

    def _say(self, text: str) -> None:
        if self._writes:
            print(text)


def _digests(folder: Path) -> dict[str, str]:
    return {name: each.sha256 for name, each in checksums_of(folder).items()}


def _is_whole(snapshot: Path, digests: dict[str, str] | None) -> bool:
    return (snapshot / WEIGHTS_FILE).exists() and first_damaged(snapshot, digests) is None


def _metrics(row: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in row.items() if name not in ("step", "tokens")}


def _require_ahead(settings: Training, start: TrainingState) -> None:
    """Where an earlier training has ended is known only once it has."""
    steps = [*settings.keep.steps, *([] if settings.max_steps is None else [settings.max_steps])]
    if any(step < start.step for step in steps) or min([settings.epochs, *settings.keep.epochs]) < start.epoch + bool(
        start.batch
    ):
        raise InputError(
            f"`continue_from` ended at step {start.step}, after {start.epoch} whole epochs, which is beyond this "
            "training's `epochs`, `max_steps` or `keep`; raise them."
        )


def _require_finite(value: float, name: str, step: int) -> None:
    if not math.isfinite(value):
        raise JobError(
            f"the {name} became {value} at step {step}; lower `learning_rate`, or add a warm-up or `clip`.",
            repeats=True,
        )


def _require_no_worse(state: TrainingState, tolerance: float = 1) -> None:
    """Overfitting can take the validation loss well beyond where it began, so that gets more room."""
    if state.first_loss is None:
        return
    margin = tolerance * (abs(state.first_loss) / 2 + 1)
    for name, loss, most in [
        ("loss", state.recent_loss, margin),
        ("validation loss", state.history[-1].get("valid_loss"), 4 * margin),
    ]:
        if loss and loss - state.first_loss > most:
            raise JobError(
                f"the training diverged: its {name} is {loss:.4g} at step {state.step}, and the loss began at "
                f"{state.first_loss:.3g}; lower `learning_rate`, or add a warm-up or `clip`.",
                repeats=True,
            )
