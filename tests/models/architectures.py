"""Tiny models of real architectures, with weights large enough that a wrong mask or position shows."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_USUAL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "max_position_embeddings": 128,
}
SETTINGS = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 128},
    "gpt_neox": _USUAL,
    "llama": _USUAL | {"num_key_value_heads": 2},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mistral": _USUAL | {"num_key_value_heads": 2, "sliding_window": 8},
    "gemma2": _USUAL
    | {"num_key_value_heads": 2, "head_dim": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
    "gpt_oss": _USUAL
    | {
        "num_key_value_heads": 2,
        "head_dim": 8,
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
        "sliding_window": 128,
    },
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


def tiny(architecture, vocab_size=100, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        architecture,
        vocab_size=vocab_size,
        initializer_range=0.3,
        bos_token_id=0,
        eos_token_id=0,
        **SETTINGS[architecture] | changes,
    )
    return AutoModelForCausalLM.from_config(config).double().eval()
