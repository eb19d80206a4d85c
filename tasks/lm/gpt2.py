"""GPT-2's architecture in training: shuffled windows of a fixed length."""

from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel

from models.cpu.dropout import replace_dropouts
from models.cpu.gpt2 import TRAINING_ATTENTION, fuse_activations
from models.output_layer import cross_entropy
from models.pretrained import load_pretrained
from orchestrator import InputError
from tasks.data.tokenizers import Vocabulary
from tasks.data.tokens import read_tokens
from tasks.lm.architectures import Gpt2
from tasks.loading.hub import folder_of
from tasks.training.settings import Training
from tasks.training.trainee import Batch, Trainee, seed_from

TOKENS_AT_ONCE = {"cpu": 2048, "cuda": 16384}


def new_gpt2(model: Gpt2, vocabulary_size: int, start: int = 0) -> GPT2LMHeadModel:
    sizes = {"n_layer": model.layers, "n_head": model.heads, "n_embd": model.width, "n_positions": model.context}
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], model.dropout)
    config = GPT2Config.from_dict(
        {"vocab_size": vocabulary_size, "bos_token_id": start, "eos_token_id": start, **sizes, **dropouts}
    )
    config.architectures = [GPT2LMHeadModel.__name__]
    return _tuned(GPT2LMHeadModel(config))


def _tuned(network: GPT2LMHeadModel) -> GPT2LMHeadModel:
    fuse_activations(network)
    replace_dropouts(network)
    network.config._attn_implementation = TRAINING_ATTENTION
    return network


@torch.no_grad()
def _from_pretrained(model: Gpt2, folder: Path, vocabulary: Vocabulary) -> GPT2LMHeadModel:
    if Vocabulary.of(folder).tokenizer.get_vocab() != vocabulary.tokenizer.get_vocab():
        raise InputError("the corpus's tokenizer is not that of the pretrained model; name the same model in both.")
    source = load_pretrained(folder)
    changes = {"n_layer": model.layers, "n_positions": model.context} | dict.fromkeys(
        ["resid_pdrop", "embd_pdrop", "attn_pdrop"], model.dropout
    )
    network = GPT2LMHeadModel(GPT2Config.from_dict(source.config.to_dict() | changes))
    for name, parameter in network.named_parameters():
        parameter.copy_(source.get_parameter(name)[: len(parameter)])
    return _tuned(network)


class Gpt2Trainee(Trainee):
    network: GPT2LMHeadModel

    def __init__(
        self,
        network: GPT2LMHeadModel,
        vocabulary: Vocabulary,
        train: NDArray[np.integer],
        valid: NDArray[np.integer],
        batch_size: int,
        seed: int,
    ) -> None:
        super().__init__()
        self.network = network
        self._context = network.config.n_positions
        self._vocabulary = replace(vocabulary, context=self._context)
        self._train, self._valid = train, valid
        self._batch_size, self._seed = batch_size, seed

    @classmethod
    def build(cls, model: Gpt2, corpus: Path, settings: Training, device: str) -> Self:
        vocabulary, train = Vocabulary.of(corpus / "tokenizer"), read_tokens(corpus, "train")
        if len(train) - 1 < model.context:
            raise InputError(
                f"the training text has {len(train) - 1} tokens, fewer than the context of {model.context}; "
                "use more text or a smaller `model.context`."
            )
        if model.pretrained:
            network = _from_pretrained(model, folder_of(model.pretrained), vocabulary)
        else:
            network = new_gpt2(model, vocabulary.size, vocabulary.start)
        trainee = cls(network, vocabulary, train, read_tokens(corpus, "valid"), settings.batch_size, settings.seed)
        trainee.rows_at_once = max(1, TOKENS_AT_ONCE[torch.device(device).type] // model.context)
        return trainee

    def _batches(self, starts: NDArray[np.int64], end: int) -> list[Batch]:
        """An example is the position at which its window starts. The text's last window may be short."""
        groups = (starts[at : at + self._batch_size] for at in range(0, len(starts), self._batch_size))
        return [Batch(group, int(np.minimum(self._context, end - group).sum())) for group in groups]

    def batches(self, epoch: int) -> list[Batch]:
        end = len(self._train) - 1
        return self._batches(
            np.random.default_rng(seed_from(self._seed, epoch)).permutation(np.arange(0, end, self._context)), end
        )

    def validation_batches(self) -> list[Batch]:
        return self._batches(np.arange(0, len(self._valid) - 1, self._context), len(self._valid) - 1)

    def forward(self, batch: Batch, rows: slice) -> tuple[Tensor, Tensor]:
        text, device = self._train if self.training else self._valid, self.network.device
        positions = batch.examples[rows, None] + np.arange(self._context + 1)  # (rows, context + 1)
        tokens = torch.from_numpy(text[positions.clip(max=len(text) - 1)].astype(np.int64)).to(device)
        hidden = self.network.transformer(input_ids=tokens[:, :-1], use_cache=False).last_hidden_state.flatten(0, 1)
        targets = tokens[:, 1:].flatten()
        if not (real := torch.from_numpy(positions[:, 1:].flatten() < len(text))).all():
            hidden, targets = hidden[real], targets[real]
        loss, nats = cross_entropy(hidden, self.network.lm_head.weight, None, targets)
        return loss, nats[None]

    def describe(self, folder: Path) -> None:
        self.network.config.save_pretrained(folder)
        self._vocabulary.save(folder)

    def compile_network(self) -> None:
        self.network.transformer.compile()
