"""Trains one GPT-2 with our loop and with Hugging Face's Trainer: same sizes, text, batch, clipping and precision.

Each is timed over a whole short training, set-up included. Ours also saves its weights and state; Trainer does not.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from benchmarks.harness import Rival, matrix_share, options, race, set_up
from orchestrator import run_task
from tasks.data.tokens import read_tokens
from tasks.lm.architectures import Gpt2
from tasks.lm.corpus import Corpus
from tasks.lm.train import Train


def trainer_loop(task: Train, vocabulary: int, device: str) -> Callable[[], None]:
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
    from transformers.trainer_callback import PrinterCallback

    model = task.model
    assert isinstance(model, Gpt2) and task.max_steps
    tokens = read_tokens(task.corpus.folder, "train")[: task.max_steps * task.batch_size * model.context]
    data = [
        {"input_ids": row, "labels": row} for row in torch.from_numpy(tokens.astype(np.int64)).view(-1, model.context)
    ]
    sizes = {"n_layer": model.layers, "n_head": model.heads, "n_embd": model.width, "n_positions": model.context}
    config = GPT2Config.from_dict({"vocab_size": vocabulary, "bos_token_id": 0, "eos_token_id": 0, **sizes})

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
            trainer = Trainer(GPT2LMHeadModel(config), settings, train_dataset=data)
            trainer.remove_callback(PrinterCallback)
            trainer.train()

    return train


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("text", help="a text file, such as WikiText-2's wiki.train.tokens")
    for name, default in {"layers": 4, "heads": 4, "width": 256, "context": 256, "batch": 8, "steps": 12}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--precision", default="float32", choices=["float32", "bfloat16"])
    arguments = parser.parse_args()
    device = set_up(arguments)
    with tempfile.TemporaryDirectory() as folder:
        corpus = run_task(Corpus.model_validate({"train": arguments.text}), Path(folder))
        model = {name: getattr(arguments, name) for name in ("layers", "heads", "width", "context")}
        task = Train.model_validate(
            {
                "corpus": corpus,
                "model": model,
                "batch_size": arguments.batch,
                "max_steps": arguments.steps,
                "precision": arguments.precision,
            }
        )

        def ours() -> None:
            with tempfile.TemporaryDirectory() as fresh:
                run_task(task, Path(fresh), gpu=0 if device.type == "cuda" else None)

        rival = Rival(
            arguments.threads, trainer_loop, task, corpus.table("summary")["vocabulary"][0].as_py(), device.type
        )
        times = race({"ours": ours, "Trainer": rival}, arguments.rounds, warm_up=True)
        share = matrix_share(ours, times["ours"], device)
    tokens = arguments.steps * arguments.batch * arguments.context
    print(
        f"ours {tokens / times['ours']:,.0f} tokens/s at {share}; "
        f"Trainer {tokens / times['Trainer']:,.0f} tokens/s; ratio {times['Trainer'] / times['ours']:.2f}"
    )


if __name__ == "__main__":
    main()
