"""Times each kind of work on one device, as a share of its rate in one large product. It needs no Ray and no download.

The weights are random and the text is generated, which changes no time. On a GPU the models have GPT-2's size and run
in bfloat16; on a CPU they are small, to try this script out.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, GPT2Config

from benchmarks.harness import matrix_rate, operations, options, race, set_up
from benchmarks.translation import our_search
from models.scoring.prefix_tree import Query
from models.scoring.transformer import TransformerScorer
from orchestrator import run_task
from tasks.lm import corpus as lm_corpus
from tasks.lm import train as lm_train
from tasks.mt import corpus as mt_corpus
from tasks.mt import train as mt_train
from tasks.training.stepper import ProcessGroup, Stepper

STEPS = 3


def scoring(sizes: dict[str, int], device: torch.device, dtype: torch.dtype) -> Callable[[], object]:
    config = GPT2Config(n_layer=sizes["layers"], n_head=sizes["heads"], n_embd=sizes["width"])
    scorer = TransformerScorer(AutoModelForCausalLM.from_config(config, dtype=dtype).to(device))
    texts = np.random.default_rng(0).integers(config.vocab_size, size=(sizes["context"] // 4, 80)).tolist()
    return partial(scorer.surprisal, [Query(tokens, list(range(60, 80))) for tokens in texts])


def training(task: lm_train.Train | mt_train.Train, device: torch.device) -> Callable[[], object]:
    trainee = task.trainee(str(device)) if isinstance(task, lm_train.Train) else task.trainee()
    stepper, batches = Stepper(trainee, task, ProcessGroup(0, 1, device)), list(islice(trainee.batches(0), STEPS))

    def steps() -> None:
        for step, batch in enumerate(batches):
            stepper.accumulate(batch, step)
            stepper.update(1e-4)

    return steps


def main() -> None:
    parser = options(__doc__)
    parser.set_defaults(device="cuda")
    arguments = parser.parse_args()
    device = set_up(arguments)
    precision = "bfloat16" if device.type == "cuda" else "float32"
    numbers = (12, 12, 768, 1024) if device.type == "cuda" else (2, 2, 64, 64)
    sizes, dtype = dict(zip(("layers", "heads", "width", "context"), numbers, strict=True)), getattr(torch, precision)
    rate = matrix_rate(device, dtype)
    print(f"{rate / 1e9:,.0f} GFLOP/s in {precision}")
    with tempfile.TemporaryDirectory() as folder:
        text = {"corpus": run_task(lm_corpus.Corpus(source="generated"), Path(folder)), "batch_size": 8}
        pairs = {"corpus": run_task(mt_corpus.Corpus(source="generated"), Path(folder))}

        def train(task: type[lm_train.Train | mt_train.Train], **given: object) -> Callable[[], Callable[[], object]]:
            return partial(training, task.model_validate(given | {"precision": precision}), device)

        llama, memory = sizes | {"type": "llama"}, {"segment": sizes["context"] // 4, "size": 8}
        cases: dict[str, Callable[[], Callable[[], object]]] = {
            "Scoring": partial(scoring, sizes, device, dtype),
            "Training GPT-2": train(lm_train.Train, **text, model=sizes),
            "Training Llama": train(lm_train.Train, **text, model=llama),
            "The same with a memory": train(lm_train.Train, **text, model=llama, memory=memory),
            "Training translation": train(mt_train.Train, **pairs),
            "The same with working memory": train(mt_train.Train, **pairs, memory={"schedule": {"after": 1}}),
            "Beam search, in float32": partial(our_search, torch.full((64, 8), 4), device),
        }
        for name, prepare in cases.items():
            taken = race({name: (work := prepare())}, arguments.rounds, warm_up=True)[name]
            print(f"{name}: {taken:.2f} s, {operations(work) / taken / rate:.1%} of that rate", flush=True)


if __name__ == "__main__":
    main()
