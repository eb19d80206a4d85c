"""Loads a language model from a folder, and chooses how it is scored."""

import json
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError

from models.awd_lstm import AwdLstm, LstmConfig
from models.lstm_surprisal import LstmScorer
from models.surprisal import Scorer
from models.weights import load_weights
from orchestrator import InputError


def is_lstm(folder: Path) -> bool:
    return bool(json.loads((folder / "config.json").read_bytes()).get("model_type") == "awd-lstm")


def load_model(folder: Path, dtype: torch.dtype, *, random_seed: int | None = None) -> Any:
    """With a seed, the model's architecture with fresh weights."""
    try:
        if is_lstm(folder):
            config = json.loads((folder / "config.json").read_bytes())
            del config["model_type"]
            torch.manual_seed(random_seed or 0)
            lstm = AwdLstm(LstmConfig(**config)).to(dtype)
            if random_seed is None:
                load_weights(lstm, folder)
            return lstm
        from models.pretrained import is_causal, load_causal

        model = load_causal(folder, dtype, random_seed=random_seed)
    except (OSError, ValueError, UnpicklingError, SafetensorError) as error:
        raise InputError(f"cannot load {folder} as a causal language model: {str(error).splitlines()[0]}") from None
    if not is_causal(model):
        raise InputError(
            f"the {model.config.model_type} model in {folder} sees the tokens that it predicts; "
            "use a causal language model."
        )
    return model


def scorer_for(model: Any) -> Scorer:
    if isinstance(model, AwdLstm):
        return LstmScorer(model)
    from models.transformer_surprisal import TransformerScorer

    return TransformerScorer(model)
