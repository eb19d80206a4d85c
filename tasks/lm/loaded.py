"""Loads a language model for scoring, and keeps it on its device."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from models.pretrained import is_causal, load_causal
from models.surprisal import Scorer, TransformerScorer
from orchestrator import InputError
from tasks.lm.vocabulary import Vocabulary


def load_model(folder: Path, dtype: torch.dtype, *, random_seed: int | None = None) -> Any:
    try:
        model = load_causal(folder, dtype, random_seed=random_seed)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot load {folder} as a causal language model: {str(error).splitlines()[0]}") from None
    if not is_causal(model):
        raise InputError(
            f"the {model.config.model_type} model in {folder} sees the tokens that it predicts; "
            "use a causal language model."
        )
    return model


class LoadedModels:
    """Holds one of a model's snapshots at a time."""

    def __init__(self, load: Callable[[Path], Any], device: str) -> None:
        self._load = load
        self._device = device
        self._held: dict[Path, Scorer] = {}

    def get(self, folder: Path) -> tuple[Scorer, Vocabulary]:
        if folder not in self._held:
            self._held.clear()
            self._held[folder] = TransformerScorer(self._load(folder).to(self._device))
        return self._held[folder], Vocabulary.of(folder)
