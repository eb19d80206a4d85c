"""The config of any causal architecture of `transformers`, from sizes that mean the same for all."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
SIZES = {"layers": "num_hidden_layers", "heads": "num_attention_heads", "width": "hidden_size"}
_GROWING = ("intermediate_size", "ffn_dim", "ffn_hidden_size", "d_ff", "moe_intermediate_size")


def defaults_of(kind: str) -> dict[str, Any]:
    return {field.name: field.default for field in fields(CONFIG_MAPPING[kind])}


def field_for(kind: str, name: str) -> str | None:
    """What this architecture calls a field, if it has one like it."""
    own: str = CONFIG_MAPPING[kind].attribute_map.get(name, name)
    names = [own, *["num_heads"] * (name == SIZES["heads"])]
    return next((each for each in names if each in defaults_of(kind)), None)


def new_config(
    kind: str, sizes: Mapping[str, int], positions: int, vocabulary: int, start: int, given: Mapping[str, Any]
) -> Any:
    """What follows from the sizes keeps its proportion to them, unless it is `given`."""
    defaults, own = defaults_of(kind), {field_for(kind, name) or name: value for name, value in given.items()}
    named = {name: field_for(kind, theirs) for name, theirs in SIZES.items()}
    settings: dict[Any, Any] = {named[name]: size for name, size in sizes.items()}
    width, heads = sizes["width"], sizes["heads"]
    usual = defaults.get(named["width"] or "", width)
    derived = {
        name: round(defaults[name] * width / usual / 8) * 8 for name in _GROWING if isinstance(defaults.get(name), int)
    }
    derived |= {"num_key_value_heads": heads, "head_dim": width // heads} if named["heads"] else {}
    if named["heads"] == "num_heads" and "expand" in defaults:  # Mamba-2's heads divide its widened state.
        derived |= {"head_dim": own.get("expand", defaults["expand"]) * width // heads, "n_groups": 1}
    if defaults.get("rotary_dim"):
        derived["rotary_dim"] = max(2, width // heads // 8 * 2)
    derived |= {"vocab_size": vocabulary, "bos_token_id": start, "eos_token_id": start}
    settings |= {field_for(kind, name): value for name, value in derived.items()}
    settings |= {field_for(kind, "max_position_embeddings"): positions, field_for(kind, "pad_token_id"): None}
    return CONFIG_MAPPING[kind](**{name: value for name, value in settings.items() if name} | own)
