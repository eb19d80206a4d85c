"""Loads a language model of `transformers` from a folder. No code that comes with a model is ever run."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM, PreTrainedModel
from transformers.utils import logging

from models.cpu.gpt2 import fuse_activations

LOCAL: dict[str, Any] = {"local_files_only": True, "trust_remote_code": False}


class IncompleteWeights(ValueError):
    """The files lack weights that the architecture has, which `transformers` would quietly fill with noise."""


def load_pretrained(
    folder: Path, dtype: torch.dtype = torch.float32, *, random_seed: int | None = None, masked: bool = False
) -> PreTrainedModel:
    """The model on the CPU, in `dtype` whatever its files hold. With a seed, its architecture with fresh weights."""
    logging.disable_progress_bar()
    config = AutoConfig.from_pretrained(folder, **LOCAL)
    # Fused attention silently drops the cap that some architectures put on attention logits.
    options: dict[str, Any] = (
        {"attn_implementation": "eager"} if getattr(config.get_text_config(), "attn_logit_softcapping", None) else {}
    )
    kind: Any = AutoModelForMaskedLM if masked else AutoModelForCausalLM
    if random_seed is None:
        loaded: Any = kind.from_pretrained(
            folder, dtype=dtype, weights_only=True, output_loading_info=True, **options, **LOCAL
        )
        model, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise IncompleteWeights(
                f"its files lack {len(missing)} of the weights of a language model, such as {missing[0]}"
            )
    else:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(random_seed)
            model = kind.from_config(config, dtype=dtype, trust_remote_code=False, **options)
    fuse_activations(model)
    ready: PreTrainedModel = model.eval()
    return ready
