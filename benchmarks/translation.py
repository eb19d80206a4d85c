"""Trains the paper's translation model on TED: our plain step, a padded `nn.Transformer` loop, and our memory step.

All three see the same number of sentence pairs, with the same threads and float32.
"""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.harness import Rival, matrix_share, options, race, set_up
from orchestrator import Input, run_task
from tasks.mt.corpus import Corpus
from tasks.mt.train import Train
from tasks.mt.trainee import read_split
from tasks.training.stepper import ProcessGroup, Stepper

VOCABULARY, WIDTH, BATCH, RATE = 8192, 128, 64, 1e-4


class Padded(nn.Module):
    """The same sizes, as one would write it with torch's own Transformer."""

    def __init__(self) -> None:
        super().__init__()
        self.source, self.target = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Buffer(torch.randn(64, WIDTH))
        self.transformer = nn.Transformer(WIDTH, 8, 4, 4, 512, 0.1, batch_first=True)
        self.output = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, source: Tensor, target: Tensor) -> Tensor:
        inputs = target[:, :-1]
        embedded = [
            table(ids) * math.sqrt(WIDTH) + self.positions[: ids.shape[1]]
            for table, ids in ((self.source, source), (self.target, inputs))
        ]
        future = torch.ones(inputs.shape[1], inputs.shape[1], dtype=torch.bool, device=source.device).triu(1)
        hidden = self.transformer(
            *embedded,
            tgt_mask=future,
            src_key_padding_mask=source == 0,
            tgt_key_padding_mask=inputs == 0,
            memory_key_padding_mask=source == 0,
        )
        return nn.functional.cross_entropy(self.output(hidden).flatten(0, 1), target[:, 1:].flatten(), ignore_index=0)


def padded_loop(corpus: Path, examples: list[int], device: str) -> Callable[[], None]:
    sources, targets = read_split(corpus, "train")
    batches = np.random.default_rng(0).permutation(examples).reshape(-1, BATCH)
    model = Padded().to(device)
    optimizer = torch.optim.Adam(model.parameters(), RATE, (0.9, 0.98), 1e-9)

    def steps() -> None:
        for rows in batches:
            optimizer.zero_grad()
            loss = model(sources.padded(rows).to(device), targets.padded(rows).to(device))
            loss.backward()
            optimizer.step()
            loss.item()

    return steps


class Ours:
    def __init__(self, corpus: Input, steps: int, device: torch.device, schedule: dict[str, int] | None) -> None:
        task = Train.model_validate({"corpus": corpus, "memory": schedule and {"schedule": schedule}})
        trainee = task.trainee()
        self._stepper = Stepper(trainee, task, ProcessGroup(0, 1, device))
        # Evenly through the lengths, so that a few steps stand for an epoch.
        whole = sorted(
            (batch for batch in trainee.batches(0) if len(batch.examples) == BATCH), key=lambda batch: batch.tokens
        )
        self.batches = [whole[(2 * step + 1) * len(whole) // (2 * steps)] for step in range(steps)]
        self.written = 0.0

    def __call__(self) -> None:
        self.written = 0.0
        for step, batch in enumerate(self.batches):
            _, sentences, written, _ = self._stepper.accumulate(batch, step).tolist()
            self._stepper.update(RATE)
            self.written += written / sentences / len(self.batches)


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("ted", help="the TED archive, or an unpacked folder")
    parser.add_argument("--steps", type=int, default=12)
    arguments = parser.parse_args()
    device = set_up(arguments)
    with tempfile.TemporaryDirectory() as folder:
        corpus = run_task(
            Corpus.model_validate({"source": "ted", "pair": "pt-en", "path": arguments.ted}), Path(folder)
        )
        # The flag of an untrained model writes at whim, so schedules see to it that the memory fills.
        memories = {
            "plain": None,
            "memory, filled at once": {"after": 1, "every": 0},
            "memory, a write after each token": {"after": 1, "every": 1},
        }
        ours = {name: Ours(corpus, arguments.steps, device, schedule) for name, schedule in memories.items()}
        examples = [example for batch in ours["plain"].batches for example in batch.examples.tolist()]
        rival = Rival(arguments.threads, padded_loop, corpus.folder, examples, str(device))
        times = race({"padded": rival, **ours}, arguments.rounds, warm_up=True)
    tokens = sum(batch.tokens for batch in ours["plain"].batches)
    print(f"padded nn.Transformer loop: {tokens / times['padded']:,.0f} target tokens/s")
    share = matrix_share(ours["plain"], times["plain"], device)
    print(
        f"plain: {tokens / times['plain']:,.0f} target tokens/s at {share}; "
        f"ratio {times['padded'] / times['plain']:.2f}"
    )
    for name in list(ours)[1:]:
        print(
            f"{name}: {ours[name].written:.1f} of 10 slots used, at {matrix_share(ours[name], times[name], device)}; "
            f"ratio to our plain step {times[name] / times['plain']:.2f}"
        )


if __name__ == "__main__":
    main()
