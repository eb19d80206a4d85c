"""Tiny trainings of every kind, and ways to compare and disturb them."""

from contextlib import contextmanager
from itertools import islice

import pytest
import torch
from safetensors.torch import load_file

from orchestrator import Context, run_task
from tasks.lm import corpus as lm_corpus
from tasks.lm import train as lm_train
from tasks.lm.corpus import generated_lines
from tasks.mt import corpus as mt_corpus
from tasks.mt import train as mt_train
from tasks.training.module import ModuleTraining

KINDS = ["gpt2", "awd-lstm", "translator"]
MODELS = {
    "gpt2": {"kind": "gpt2", "layers": 1, "heads": 2, "width": 16, "context": 64},
    "awd-lstm": {"kind": "awd-lstm", "layers": 2, "embedding": 8, "width": 12, "context": 20, "splits": [20, 60]},
    "translator": {"layers": 1, "heads": 2, "width": 16, "feed_forward": 24},
}
SMALL = {"layers": 2, "width": 16, "context": 24}
ARCHITECTURES = {
    "llama": {
        "model": SMALL | {"type": "llama", "heads": 2, "config": {"num_key_value_heads": 1, "attention_dropout": 0.1}}
    },
    "gpt_neox": {"model": SMALL | {"type": "gpt_neox", "heads": 2}},
    "gemma2": {"model": SMALL | {"type": "gemma2", "heads": 2, "config": {"final_logit_softcapping": 0.5}}},
    "mamba": {"model": SMALL | {"type": "mamba", "config": {"state_size": 2}}},
    "rwkv": {"model": SMALL | {"type": "rwkv", "config": {"rescale_every": 1}}},
    "vectors": {"model": SMALL | {"type": "llama", "heads": 2}, "memory": {"segment": 7, "size": 2, "unroll": 1}},
    "tokens": {"model": SMALL | {"heads": 2}, "memory": {"segment": 7, "size": 2, "content": "tokens"}},
}
LSTM_DROPOUTS = ["weight_drop", "input_dropout", "hidden_dropout", "output_dropout", "embedding_dropout"]


def write_text(path, split, lines):
    path.write_text("".join(line + "\n" for line in islice(generated_lines(split), lines)))
    return path


class Trainings:
    def __init__(self, folder):
        self.folder = folder
        files = {
            split: write_text(folder / split, split, lines)
            for split, lines in [("train", 40), ("valid", 6), ("test", 6)]
        }
        self.text = run_task(lm_corpus.Corpus.model_validate({**files, "tokenizer": "word"}), folder)
        self.pairs = run_task(mt_corpus.Corpus(source="generated", max_pairs=41, vocabulary=300), folder)

    def task(self, kind, dropout=0.2, **params):
        """An epoch has about ten steps. In the last one of the translator's, one example is left for the batch."""
        if kind in ARCHITECTURES:
            usual = {"corpus": self.text, "batch_size": 11, "epochs": 2, "learning_rate": 0.01}
            return lm_train.Train.model_validate(usual | ARCHITECTURES[kind] | params)
        dropouts = dict.fromkeys(LSTM_DROPOUTS if kind == "awd-lstm" else ["dropout"], dropout)
        penalties = {"activation_penalty": 2, "change_penalty": 1} if kind == "awd-lstm" else {}
        common = {
            "model": MODELS[kind] | dropouts | penalties,
            "epochs": 2,
            "learning_rate": 0.01,
            "schedule": {"warmup": 3},
        }
        if kind == "translator":
            return mt_train.Train.model_validate(
                {"corpus": self.pairs, "batch_size": 5, "memory": {"size": 3}} | common | params
            )
        return lm_train.Train.model_validate(
            {"corpus": self.text, "batch_size": 2 if kind == "gpt2" else 5} | common | params
        )

    def run(self, kind, **params):
        return run_task(self.task(kind, **params), self.folder)


def weights(folder, which="last"):
    return {
        name: tensor.tolist() for name, tensor in load_file(folder / "weights" / which / "model.safetensors").items()
    }


class Crash(BaseException):
    pass


@contextmanager
def crashing_at(step):
    def progress(self, done, *_):
        if done == step:
            raise Crash

    with pytest.MonkeyPatch.context() as patch, pytest.raises(Crash):
        patch.setattr(Context, "progress", progress)
        yield


class Line(ModuleTraining, name="test.line"):
    width: int = 1

    def network(self):
        return torch.nn.Linear(self.width, 1)

    def examples(self, split):
        return [{"x": torch.tensor([x / 10]), "y": 3 * x / 10 - 1} for x in range(20 if split == "train" else 3)]

    def loss(self, network, batch):
        return (network(batch["x"])[:, 0] - batch["y"]).square().mean()
