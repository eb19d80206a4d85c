"""Loads a language model of `transformers` from a folder. No code that comes with a model is ever run."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, PreTrainedModel
from transformers.utils import logging

from models.cpu.gpt2 import fuse_activations
from models.weights import WEIGHTS_FILE

LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}
MEMORY_SETTINGS, INITIAL_MEMORY = "segment_memory", "initial_memory"
"""Where a model with a memory across segments has that: in its config, and among its parameters."""
_plain: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


class IncompleteWeights(ValueError):
    """The files lack weights that the architecture has, which `transformers` would quietly fill with noise."""


def attention_for(config: Any) -> dict[str, Any]:
    """Fused attention silently drops the cap that some architectures put on attention logits."""
    return {"attn_implementation": "eager"} if getattr(config.get_text_config(), "attn_logit_softcapping", None) else {}


def load_pretrained(
    folder: Path,
    dtype: torch.dtype = torch.float32,
    *,
    random_seed: int | None = None,
    masked: bool = False,
    changes: Mapping[str, Any] | None = None,
) -> PreTrainedModel:
    """The model on the CPU, in `dtype` whatever its files hold. With a seed, its architecture with fresh weights.

    Its output layer has at least float32.
    """
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    config = AutoConfig.from_pretrained(folder, **LOCAL, **changes or {})
    options = attention_for(config)
    kind: Any = AutoModelForMaskedLM if masked else AutoModelForCausalLM
    load, unrounded = partial(kind.from_pretrained, folder, config=config, weights_only=True, **options, **LOCAL), None
    if random_seed is None:
        if dtype.itemsize == 2 and config.dtype != dtype:
            unrounded = load(dtype="auto").get_output_embeddings()
        model, report = load(dtype=dtype, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise IncompleteWeights(
                f"its files lack {len(missing)} of the weights of a language model, such as {missing[0]}"
            )
    else:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(random_seed)
            model = kind.from_config(config, dtype=dtype, trust_remote_code=False, **options)
    if getattr(config, MEMORY_SETTINGS, None):
        with safe_open(folder / WEIGHTS_FILE, "pt") as file:
            first = file.get_tensor(INITIAL_MEMORY).to(dtype)
        model.register_parameter(INITIAL_MEMORY, nn.Parameter(first * (random_seed is None)))
    if dtype.itemsize == 2 and config.model_type != "mobilebert":  # That joins the layer's weights to others.
        _widen(model.get_output_embeddings(), unrounded or model.get_output_embeddings())
    fuse_activations(model)
    ready: PreTrainedModel = model.eval()
    return ready


def _widen(layer: nn.Module, unrounded: nn.Module) -> None:
    """To float32, and untied. Pythia's logits lie near 1,000, where bfloat16 has steps of 4 or 8."""
    for name, weights in list(unrounded.named_parameters(recurse=False)):
        setattr(layer, name, nn.Parameter(weights.detach().float()))
    layer.register_forward_pre_hook(lambda _, arguments: arguments[0].float())


def logits_from(model: Any, hidden: Tensor) -> Tensor:
    """The last layer's outputs (rows, width) to logits, with whatever cap or scale the architecture puts on them."""
    hidden = hidden.to(model.get_output_embeddings().weight.dtype)
    if has_plain_output(model):
        logits: Tensor = model.get_output_embeddings()(hidden)
        return logits
    return _through_the_model(model, hidden)


def _through_the_model(model: Any, hidden: Tensor) -> Tensor:
    with model.get_output_embeddings().register_forward_pre_hook(lambda *_: hidden[None]):
        logits: Tensor = model(input_ids=hidden.new_zeros(1, 1, dtype=torch.long), use_cache=False).logits[0]
    return logits


def has_plain_output(model: Any) -> bool:
    """Whether its logits are just its output layer's."""
    if model not in _plain:
        layer = model.get_output_embeddings()
        with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.autocast(model.device.type, enabled=False):
            probe = 30 * torch.randn(1, layer.in_features).to(layer.weight)
            _plain[model] = torch.allclose(_through_the_model(model, probe).to(probe), layer(probe))
    return _plain[model]
