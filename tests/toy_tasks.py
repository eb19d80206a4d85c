"""Small tasks of every kind, which note what they do in a journal and wait wherever a test has put a gate."""

import ctypes
import os
import time
from pathlib import Path
from typing import Any, Literal

from orchestrator import File, Gathered, Input, JobError, Params, ShardedTask, Task, TrainingTask

JOURNAL = Path()


def note(what):
    with (JOURNAL / "journal.txt").open("a") as journal:
        journal.write(f"{what} {os.getpid()}\n")


def work(what):
    if (hook := JOURNAL / f"at {what}").exists():
        code = hook.read_text()
        hook.unlink()
        exec(code, {"Path": Path, "os": os})
    if (JOURNAL / f"gate {what}").exists():
        note(f"waiting {what}")
        while (JOURNAL / f"gate {what}").exists():
            time.sleep(0.02)
    if (JOURNAL / f"break {what}").exists():
        raise ZeroDivisionError(f"broken {what}")
    if (JOURNAL / f"crash {what}").exists():
        note(f"crashed {what}")
        ctypes.string_at(0)
    if (JOURNAL / f"fill {what}").exists():
        Path("/dev/full").write_text(what)
    note(what)
    if (JOURNAL / "slow").exists():
        time.sleep(0.3)


class Shape(Params):
    width: int = 8
    rate: float = 1.0


class Numbers(Task, name="toy.numbers", tables=["numbers"]):
    count: int = 3
    mode: Literal["up", "down"] = "up"
    shape: Shape = Shape()
    anything: Any = None
    source: File | None = None

    def run(self, context):
        work(f"numbers {self.count}")
        context.note(f"counting to {self.count}")
        start = int(self.source.path.read_text()) if self.source else 0
        context.save("numbers", {"n": list(range(start, start + self.count))})
        (context.folder / "unread.txt").write_text("Nothing reads this.")
        context.log({"count": self.count, "odd name@1": 1})


class Powers(ShardedTask, name="toy.powers", tables=["powers"]):
    numbers: Input
    exponent: int = 2

    def shards(self):
        return self.numbers.table("numbers")["n"].to_pylist()

    def model_key(self):
        return self.exponent

    def load(self, context):
        note(f"load {self.exponent}")
        return self.exponent

    def run_shard(self, model, shard, context):
        work(f"shard {shard}^{model}")
        return {"powers": [{"n": shard, "power": shard**model % 1009}]}


class Secret(Task, name="toy.secret"):
    def run(self, context):
        context.save(
            "secret",
            {
                "reversed": [os.environ["HF_TOKEN"][::-1]],
                "others": [sum("MLFLOW_TRACKING" in name for name in os.environ)],
            },
        )


class Total(Task, name="toy.total", tables=["total"]):
    parts: Gathered
    title: str = ""

    def run(self, context):
        work("total")
        context.save("total", {"total": [sum(self.parts.table("powers")["power"].to_pylist())]})


class Sum(TrainingTask, name="toy.sum", tables=["sum"]):
    """Adds its inputs once in each step, and saves a checkpoint after each."""

    numbers: Input | None = None
    source: File | None = None
    steps: int = 4

    def run(self, context):
        step, total = map(int, (context.checkpoint / "state").read_text().split()) if context.checkpoint else (0, 0)
        while (step := step + 1) <= self.steps:
            work(f"step {step}")
            total += sum(self.numbers.table("numbers")["n"].to_pylist()) if self.numbers else 0
            total += int(self.source.path.read_text()) if self.source else 0
            context.log({"total": total}, step)
            with context.saving_checkpoint(step) as folder:
                (folder / "state").write_text(f"{step} {total}")
        context.save("sum", {"total": [total]})


class Stack(Task, name="toy.stack"):
    parts: Gathered

    def run(self, context):
        work("stack")
        context.save("rows", self.parts.table("numbers"))


class Fit(Task, name="toy.fit", tables=["fit"]):
    """Its loss is lowest at a rate of 3. It diverges above 90."""

    rate: float
    seed: int = 0

    def run(self, context):
        work(f"fit {self.rate:g} {self.seed}")
        if self.rate > 90:
            raise JobError("it diverged.", repeats=True)
        context.save("fit", {"loss": [abs(self.rate - 3) + self.seed * self.rate / 10]})
        context.log({"speed": self.rate})


class Use(Task, name="toy.use", tables=["use"]):
    fit: Input

    def run(self, context):
        work("use")
        context.save("use", {"rate": [self.fit.params.rate], "seed": [self.fit.params.seed]})
