"""Trains one model with our loop and with Hugging Face's Trainer: same sizes, text, batch, clipping and precision.

Each is timed over a whole short training, set-up included. Ours also saves its weights and state; Trainer does not.
With --memory, it times a memory across four segments against the same segments without one.
"""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Rival, matrix_share, operations, options, race, set_up
from orchestrator import run_task
from tasks.data.tokens import read_tokens
from tasks.lm.architectures import AwdLstm, Memory
from tasks.lm.corpus import Corpus
from tasks.lm.train import Train


def trainer_loop(task: Train, saved: Path, device: str) -> Callable[[], None]:
    """The model has the config that ours has `saved`."""
    from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments
    from transformers.trainer_callback import PrinterCallback

    model, config = task.model, AutoConfig.from_pretrained(saved)
    assert not isinstance(model, AwdLstm) and task.max_steps
    tokens = read_tokens(task.corpus.folder, "train")[: task.max_steps * task.batch_size * model.context]
    data = [
        {"input_ids": row, "labels": row} for row in torch.from_numpy(tokens.astype(np.int64)).view(-1, model.context)
    ]

    def train() -> None:
        with tempfile.TemporaryDirectory() as folder:
            settings = TrainingArguments(
                folder,
                per_device_train_batch_size=task.batch_size,
                max_steps=task.max_steps or 0,
                learning_rate=task.learning_rate,
                bf16=task.precision == "bfloat16",
                use_cpu=device == "cpu",
                save_strategy="no",
                report_to=[],
                disable_tqdm=True,
            )
            trainer = Trainer(AutoModelForCausalLM.from_config(config), settings, train_dataset=data)
            trainer.remove_callback(PrinterCallback)
            trainer.train()

    return train


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("text", help="a text file, such as WikiText-2's wiki.train.tokens")
    for name, default in {"layers": 4, "heads": 4, "width": 256, "context": 256, "batch": 8, "steps": 12}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--type", help="an architecture other than GPT-2's, such as llama")
    parser.add_argument("--memory", type=int, help="its places")
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    arguments = parser.parse_args()
    device, tokens = set_up(arguments), arguments.steps * arguments.batch * arguments.context
    gpu = 0 if device.type == "cuda" else None

    def ours(task: Train) -> None:
        with tempfile.TemporaryDirectory() as fresh:
            run_task(task, Path(fresh), gpu=gpu)

    with tempfile.TemporaryDirectory() as folder:
        corpus = run_task(Corpus.model_validate({"train": arguments.text}), Path(folder))
        sizes = ("layers", "heads", "width", "context", *["type"] * bool(arguments.type))
        given = {"corpus": corpus, "model": {name: getattr(arguments, name) for name in sizes}}
        given |= {"batch_size": arguments.batch, "max_steps": arguments.steps, "precision": arguments.precision}
        if arguments.memory:
            memories = {str(size): Memory(segment=arguments.context // 4, size=size) for size in (arguments.memory, 0)}
            both = {size: partial(ours, Train.model_validate(given | {"memory": m})) for size, m in memories.items()}
            with_it, without = race(both, arguments.rounds, warm_up=True).values()
            more, fewer = map(operations, both.values())
            print(
                f"{tokens / with_it:,.0f} tokens/s: {with_it / without:.2f} times as long as without a memory, for "
                f"{more / fewer:.2f} times the arithmetic; ratio {with_it / without * fewer / more:.2f}"
            )
            return
        task = Train.model_validate(given)
        saved = run_task(task, Path(folder), gpu=gpu).folder / "weights/last"
        rival = Rival(arguments.threads, trainer_loop, task, saved, device.type)
        times = race({"ours": partial(ours, task), "Trainer": rival}, arguments.rounds, warm_up=True)
        share = matrix_share(partial(ours, task), times["ours"], device)
    print(
        f"ours {tokens / times['ours']:,.0f} tokens/s at {share}; "
        f"Trainer {tokens / times['Trainer']:,.0f} tokens/s; ratio {times['Trainer'] / times['ours']:.2f}"
    )


if __name__ == "__main__":
    main()
