"""A model's tokenizer, with what else decides how text reaches that model."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from tokenizers import Tokenizer

from orchestrator import InputError
from tasks.lm.spacing import Spacing


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    start: int
    """The one token that comes before a text: the tokenizer's start token, or else its end token."""
    unknown: int | None
    spacing: Spacing
    context: int | None
    """The most tokens that the model can take."""

    @property
    def start_token(self) -> str:
        return str(self.tokenizer.id_to_token(self.start))

    @staticmethod
    @lru_cache(maxsize=4)
    def of(folder: Path) -> "Vocabulary":
        from transformers import AutoConfig, AutoTokenizer

        from models.pretrained import LOCAL

        try:
            config = AutoConfig.from_pretrained(folder, **LOCAL).get_text_config()
            wrapped = AutoTokenizer.from_pretrained(folder, **LOCAL)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the model in {folder}: {str(error).splitlines()[0]}") from None
        tokenizer = getattr(wrapped, "backend_tokenizer", None)
        start = wrapped.eos_token_id if wrapped.bos_token_id is None else wrapped.bos_token_id
        if tokenizer is None or tokenizer.get_vocab_size(with_added_tokens=False) < 2:
            raise InputError(
                f"the model in {folder} has no tokenizer that gives character offsets; save its tokenizer.json there."
            )
        if start is None:
            raise InputError(
                f"the tokenizer in {folder} has neither a start nor an end token; use a causal language model."
            )
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.encode_special_tokens = True  # A text that spells a special token is still just text.
        context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return Vocabulary(tokenizer, start, wrapped.unk_token_id, getattr(config, "text_spacing", "plain"), context)
