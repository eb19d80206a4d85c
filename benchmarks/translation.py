"""The paper's translation model on TED, beside JoeyNMT's of the same sizes: training steps, and beam search.

Both have the same sentences, threads and float32. The search is of untrained models that may not end a sentence, so
that both write the same number of tokens.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Rival, matrix_share, options, race, set_up
from models.translation import END, MEM
from models.translation.memory import MemoryRule
from models.translation.network import Translator, TranslatorConfig
from models.translation.search import Search, most_tokens, translate
from orchestrator import Input, run_task
from tasks.mt.corpus import Corpus
from tasks.mt.train import Train
from tasks.mt.trainee import read_split
from tasks.training.stepper import ProcessGroup, Stepper

VOCABULARY, WIDTH, BATCH, RATE, BEAM = 8192, 128, 64, 1e-4, 5


def joey_model(device: str) -> Any:
    from joeynmt.model import build_model
    from joeynmt.vocabulary import Vocabulary

    names = ("unk", "pad", "bos", "eos")
    specials = {
        f"{name}_{kind}": value for at, name in enumerate(names) for kind, value in (("id", at), ("token", name))
    }
    words = Vocabulary(list(map(str, range(4, VOCABULARY))), SimpleNamespace(**specials, sep_token=None, lang_tags=[]))
    side = {
        "type": "transformer",
        "num_layers": 4,
        "num_heads": 8,
        "hidden_size": WIDTH,
        "ff_size": 512,
        "dropout": 0.1,
    }
    side |= {"embeddings": {"embedding_dim": WIDTH, "scale": True}, "layer_norm": "post"}
    model = build_model({"encoder": side, "decoder": side}, words, words)
    model.loss_function = ("crossentropy", 0.0)
    return model.to(device)


def joey_batch(source: Tensor, target: Tensor | None, device: str) -> Any:
    from joeynmt.batch import Batch

    # Its padding, start and end have the ids after ours.
    ids, wanted = source + (source < MEM), None if target is None else target + (target < MEM)
    return Batch(ids, source.count_nonzero(1), None, wanted, None, torch.arange(len(ids)), torch.device(device), 1, 3)


def joey_steps(corpus: Path, batches: list[list[int]], device: str) -> Callable[[], None]:
    (sources, targets), model = read_split(corpus, "train"), joey_model(device)
    optimizer = torch.optim.Adam(model.parameters(), RATE, (0.9, 0.98), 1e-9)

    def steps() -> None:
        for rows in np.array(batches):
            optimizer.zero_grad()
            batch = joey_batch(sources.padded(rows), targets.padded(rows), device)
            loss = model(return_type="loss", **vars(batch))[0] / batch.ntokens
            loss.backward()
            optimizer.step()
            loss.item()

    return steps


def joey_search(source: Tensor, device: str) -> Callable[[], object]:
    from joeynmt.search import search

    model, length = joey_model(device).eval(), int(most_tokens(source).max())
    return lambda: search(model, joey_batch(source, None, device), length, BEAM, 1.0, min_output_length=length)


def our_search(source: Tensor, device: torch.device) -> Callable[[], object]:
    network = Translator(TranslatorConfig(VOCABULARY, VOCABULARY)).to(device).eval()
    network.output.bias.data[END] = -1e4
    return lambda: translate(network, MemoryRule(), source.to(device), np.zeros(len(source), np.uint64), Search(BEAM))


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
        alike = [batch.examples.tolist() for batch in ours["plain"].batches]
        shuffled = np.random.default_rng(0).permutation(np.ravel(alike)).reshape(-1, BATCH).tolist()
        rivals = {
            name: Rival(arguments.threads, joey_steps, corpus.folder, batches, str(device))
            for name, batches in {"in random batches, as its own are": shuffled, "in our batches": alike}.items()
        }
        times = race(rivals | ours, arguments.rounds, warm_up=True)
        sources = read_split(corpus.folder, "train")[0]
    tokens = sum(batch.tokens for batch in ours["plain"].batches)
    share = matrix_share(ours["plain"], times["plain"], device)
    print(f"plain: {tokens / times['plain']:,.0f} target tokens/s at {share}")
    for name in rivals:
        print(f"JoeyNMT {name}: {tokens / times[name]:,.0f} target tokens/s; ratio {times[name] / times['plain']:.2f}")
    for name in list(ours)[1:]:
        print(
            f"{name}: {ours[name].written:.1f} of 10 slots used, at {matrix_share(ours[name], times[name], device)}; "
            f"ratio to our plain step {times[name] / times['plain']:.2f}"
        )
    # Eight tokens lead to 26, which is a usual length of a translation.
    source = sources.padded(np.flatnonzero(sources.lengths == 8)[:BATCH])
    rival = Rival(arguments.threads, joey_search, source, str(device))
    times = race({"ours": our_search(source, device), "JoeyNMT": rival}, arguments.rounds, warm_up=True)
    rates = ", ".join(f"{name} {len(source) / taken:.1f} sentences/s" for name, taken in times.items())
    print(f"a beam of {BEAM}: {rates}; ratio {times['JoeyNMT'] / times['ours']:.2f}")


if __name__ == "__main__":
    main()
