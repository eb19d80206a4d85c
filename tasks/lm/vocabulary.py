"""A model's tokenizer, with what else decides how text reaches that model."""

import json
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from orchestrator import InputError
from tasks.lm.spacing import Spacing

CONVENTIONS = "text_conventions.json"
PIECE_CHARACTERS = 1 << 16


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    start: int
    """The one token that comes before a text: the tokenizer's start token, or else its end token."""
    unknown: int | None
    line_end: int | None
    """The token that stands for a line's end, in tokenizers that were fitted without line feeds."""
    spacing: Spacing
    context: int | None
    """The most tokens that the model can take."""

    def __post_init__(self) -> None:
        self.tokenizer.no_padding()
        self.tokenizer.no_truncation()
        self.tokenizer.encode_special_tokens = True  # A text that spells a special token is still just text.

    @property
    def size(self) -> int:
        return int(self.tokenizer.get_vocab_size())

    @property
    def start_token(self) -> str:
        return str(self.tokenizer.id_to_token(self.start))

    def encode_lines(self, lines: Sequence[str]) -> Sequence[int]:
        ending, ids = [] if self.line_end is None else [self.line_end], array("l")
        pieces: list[tuple[str, list[int]]] = []
        for line in lines:
            *earlier, last = self._pieces(line if ending else line + "\n")
            pieces += [*((piece, []) for piece in earlier), (last, ending)]
        at_once = max(1, len(pieces) * 16 * PIECE_CHARACTERS // (sum(map(len, lines)) + 1))
        for batch in (pieces[start : start + at_once] for start in range(0, len(pieces), at_once)):
            encodings = self.tokenizer.encode_batch_fast([piece for piece, _ in batch], add_special_tokens=False)
            for encoding, (_, after) in zip(encodings, batch, strict=True):
                ids.extend(encoding.ids + after)
        return ids

    def _pieces(self, line: str) -> list[str]:
        """A tokenizer needs some 180 bytes for each character, so a long line is cut where that changes no token."""

        def ids(start: int, end: int) -> list[int]:
            return list(self.tokenizer.encode(line[start:end], add_special_tokens=False).ids)

        pieces, start = [], 0
        while len(line) - start > 2 * PIECE_CHARACTERS:
            near = start + PIECE_CHARACTERS
            places = sorted(range(near, near + 200), key=lambda at: line[at] != " ")
            # Some tokenizers put a space before every text, so the cut may have to take the line's own.
            cuts = ((at, after) for at in places for after in range(at, at + 1 + (line[at] == " ")))
            whole = ids(near - 200, near + 400)
            end, after = next(
                (cut for cut in cuts if ids(near - 200, cut[0]) + ids(cut[1], near + 400) == whole), (near, near)
            )
            pieces.append(line[start:end])
            start = after
        return [*pieces, line[start:]]

    def save(self, folder: Path) -> None:
        """As files that `AutoTokenizer` loads too."""
        folder.mkdir(exist_ok=True)
        self.tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
        names = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "bos_token": self.start_token,
            "eos_token": self.start_token,
        }
        if self.unknown is not None:
            names["unk_token"] = str(self.tokenizer.id_to_token(self.unknown))
        conventions = {
            "start": self.start,
            "unknown": self.unknown,
            "line_end": self.line_end,
            "spacing": self.spacing,
            "context": self.context,
        }
        for name, content in (("tokenizer_config.json", names), (CONVENTIONS, conventions)):
            (folder / name).write_text(json.dumps(content, indent=2), encoding="utf-8")

    @staticmethod
    @lru_cache(maxsize=4)
    def of(folder: Path) -> "Vocabulary":
        if (folder / CONVENTIONS).exists():
            return Vocabulary(
                Tokenizer.from_file(str(folder / "tokenizer.json")), **json.loads((folder / CONVENTIONS).read_bytes())
            )
        from transformers import AutoConfig, AutoTokenizer

        from models.pretrained import LOCAL

        try:
            config = AutoConfig.from_pretrained(folder, **LOCAL).get_text_config()
            wrapped: Any = AutoTokenizer.from_pretrained(folder, **LOCAL)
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
        context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        return Vocabulary(tokenizer, start, wrapped.unk_token_id, None, "plain", context)
