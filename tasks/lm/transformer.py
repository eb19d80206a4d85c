"""Any causal architecture of `transformers` in training: fresh or pretrained, with LoRA, or with a memory."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

from models.ablation import blocks_of
from models.configs import new_config
from models.cpu.dropout import replace_dropouts
from models.cpu.gpt2 import TRAINING_ATTENTION, fuse_activations
from models.output_layer import cross_entropy
from models.pretrained import MEMORY_SETTINGS, attention_for, has_plain_output, load_pretrained, logits_from
from models.scoring.scorers import is_causal
from models.segment_memory import SegmentRule, add_memory, segments
from models.weights import WEIGHTS_FILE, gathered, tensors_of
from orchestrator import InputError, JobError, suggest
from tasks.data.tokenizers import Vocabulary
from tasks.lm.architectures import Gpt2, Lora, Transformers, TransformerTraining
from tasks.lm.examples import ExamplesTrainee
from tasks.loading.hub import folder_of

ADAPTER_FILE = "adapter.safetensors"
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


def _pretrained(model: Gpt2 | Transformers, vocabulary: Vocabulary, **changes: Any) -> Any:
    assert model.pretrained
    if Vocabulary.of(folder := folder_of(model.pretrained)).tokenizer.get_vocab() != vocabulary.tokenizer.get_vocab():
        raise InputError("the corpus's tokenizer is not that of the pretrained model; name the same model in both.")
    return load_pretrained(folder, changes=changes)


@torch.no_grad()
def _gpt2(model: Gpt2, vocabulary: Vocabulary) -> GPT2LMHeadModel:
    if not model.pretrained:
        return new_gpt2(model, vocabulary.size, vocabulary.start)
    source = _pretrained(model, vocabulary)
    dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], model.dropout)
    changes = {"n_layer": model.layers, "n_positions": model.context, **dropouts, MEMORY_SETTINGS: None}
    network = GPT2LMHeadModel(GPT2Config.from_dict(source.config.to_dict() | changes))
    for name, parameter in network.named_parameters():
        parameter.copy_(source.get_parameter(name)[: len(parameter)])
    return _tuned(network)


def new_network(model: Gpt2 | Transformers, vocabulary: Vocabulary, positions: int) -> Any:
    """`positions` are the most that it is given at once."""
    if isinstance(model, Gpt2):
        return _gpt2(model.model_copy(update={"context": positions}), vocabulary)
    network = _built(model, vocabulary, positions)
    network.config.architectures, network.config.dtype = [type(network).__name__], torch.float32
    replace_dropouts(network)
    return network.train()


def _built(model: Transformers, vocabulary: Vocabulary, positions: int) -> Any:
    try:
        if model.pretrained:
            network = _pretrained(model, vocabulary, **model.config)
        else:
            sizes = model.sizes(), positions, vocabulary.size, vocabulary.start
            config = new_config(str(model.type), *sizes, model.config)
            network = AutoModelForCausalLM.from_config(config, trust_remote_code=False, **attention_for(config)).eval()
        if hasattr(network.config, "rescale_every"):  # RWKV would else change its weights whenever it is validated.
            network.config.rescale_every = 0
        tolerance = 1e-3 if model.pretrained else 1e-6  # Fresh weights leak little.
        causal = is_causal(lambda tokens: network(input_ids=tokens, use_cache=False).logits, tolerance)
    except (InputError, JobError, MemoryError, OSError):
        raise
    except Exception as error:  # Each architecture fails in its own way.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise InputError(f"the model does not run at these sizes and with this `config` ({cause}).") from None
    if not causal:
        raise InputError(f"a {model.type} model sees the tokens that it predicts; use a causal architecture.")
    fuse_activations(network)
    return network


class TransformerTrainee(ExamplesTrainee):
    network: Any

    def __init__(self, model: Gpt2 | Transformers, corpus: Path, settings: TransformerTraining, device: str) -> None:
        super().__init__(corpus, model.context, settings)
        self._rule = settings.memory and SegmentRule(**settings.memory.model_dump())
        self._vocabulary = replace(Vocabulary.of(corpus / "tokenizer"), context=None if self._rule else model.context)
        self.network = new_network(
            model, self._vocabulary, settings.memory.positions if settings.memory else model.context
        )
        self._is_plain, self._lora = has_plain_output(self.network), settings.lora
        if self._lora:
            _add_adapters(self.network, self._lora)
            self.resumes_from = ADAPTER_FILE
        if self._rule:
            add_memory(self.network, self._rule)
        else:
            setattr(self.network.config, MEMORY_SETTINGS, None)
        if settings.activation_checkpointing:
            self.network.activation_checkpointing_enable()
        if settings.fsdp:
            self.sharded = blocks_of(self.network)
        longest = self._train.take(np.arange(min(64, len(self._train.targets))))[0].shape[1]
        self.rows_at_once = max(1, TOKENS_AT_ONCE[torch.device(device).type] // longest)

    def loss(self, inputs: Tensor, targets: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
        if self._rule:
            lengths = inputs.shape[1] - counted.flip(1).int().argmax(1)
            hidden = torch.cat([each for each, _ in segments(self.network, self._rule, inputs, lengths)], 1)
        else:
            hidden = self.network.base_model(input_ids=inputs, use_cache=False).last_hidden_state
        hidden, targets = (
            (hidden.flatten(0, 1), targets.flatten()) if counted.all() else (hidden[counted], targets[counted])
        )
        layer = self.network.get_output_embeddings()
        if self._is_plain:
            return cross_entropy(hidden.to(layer.weight.dtype), layer.weight, layer.bias, targets)
        logits = logits_from(self.network, hidden).to(layer.weight.dtype)
        loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        return loss, loss.detach()

    def changes(self) -> dict[str, Tensor]:
        return {name: each for name, each in tensors_of(self.network).items() if not self._lora or each.requires_grad}

    def snapshot(self) -> dict[str, dict[str, Tensor]]:
        """Under LoRA: the model with its adapters merged in, and beside it the adapters, to go on from."""
        if not self._lora:
            return super().snapshot()
        whole, merged = gathered(tensors_of(self.network)), {}
        for name, tensor in ((name, tensor) for name, tensor in whole.items() if ".lora_" not in name):
            if name.endswith(".base_layer.weight"):
                layer = self.network.get_submodule(path := name.removesuffix(".base_layer.weight"))
                change = whole[f"{path}.lora_B.default.weight"] @ whole[f"{path}.lora_A.default.weight"]
                tensor = tensor + layer.scaling["default"] * (change.T if layer.fan_in_fan_out else change)
            merged[name.replace(".base_layer.", ".")] = tensor.contiguous()
        return {WEIGHTS_FILE: merged, ADAPTER_FILE: {name: whole[name] for name in self.changes()}}

    def describe(self, folder: Path) -> None:
        self.network.config.save_pretrained(folder)
        self._vocabulary.save(folder)

    def compile_network(self) -> None:
        self.network.base_model.compile()


def _add_adapters(network: Any, lora: Lora) -> None:
    from peft import LoraConfig, inject_adapter_in_model

    linear = [
        name
        for name, each in network.named_modules()
        if isinstance(each, torch.nn.Linear | Conv1D) and each is not network.get_output_embeddings()
    ]
    for target in (each for each in lora.targets if not any(f".{name}".endswith(f".{each}") for name in linear)):
        fix = suggest(target, dict.fromkeys(name.rpartition(".")[2] for name in linear))
        raise InputError(f"`lora.targets` has '{target}', which is no linear layer below the output layer; {fix}")
    targets, transposed = lora.targets or "all-linear", any(isinstance(each, Conv1D) for each in network.modules())
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=targets, fan_in_fan_out=transposed)
    try:
        inject_adapter_in_model(config, network)
    except ValueError as error:
        raise InputError(f"cannot add adapters ({error}); name this model's linear layers as `lora.targets`.") from None
