"""Tokenizers: fitting byte-level BPE, and the conventions by which text reaches a model."""

import json
import re
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from orchestrator import InputError


def fit_bpe(lines: Iterable[str], size: int, specials: list[str], *, prefix_space: bool) -> Tokenizer:
    """The special tokens get the first ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        lines,
        trainers.BpeTrainer(vocab_size=size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False),
    )
    tokenizer.encode_special_tokens = True
    return tokenizer


Spacing = Literal["plain", "wikitext"]


def respace(text: str, spacing: Spacing) -> str:
    """Ordinary text as the corpus would have it: `Alice's well-known list:` as `Alice 's well @-@ known list :`."""
    if spacing == "plain":
        return text
    text = re.sub(r"[^\w\s'@]", _set_apart, text)
    text = re.sub(r"(?<=\w)'", " '", text)
    return " ".join(text.split())


def _set_apart(mark: re.Match[str]) -> str:
    before, after = mark.string[: mark.start()][-1:], mark.string[mark.end() :][:1]
    joins = (
        before.isalnum() and after.isalnum()
        if mark[0] == "-"
        else mark[0] in ".," and before.isdigit() and after.isdigit()
    )
    return f" @{mark[0]}@ " if joins else f" {mark[0]} "


CONVENTIONS = "text_conventions.json"
PIECE_CHARACTERS = 1 << 16


Span = tuple[int, int]
"""The start and end of some characters of a text."""


@dataclass(frozen=True)
class TokenizedText:
    tokens: list[int]
    """After one start token, which is among them."""
    spans: list[range]
    """For each span, the positions of the tokens that overlap it or the space before it."""
    words: Sequence[int | None] = ()
    """For a masked model: the tokenizer's own number of each token's word, without the start token."""


def _respaced(text: str, spans: Sequence[Span], spacing: Spacing) -> tuple[str, list[Span]]:
    """The text as the model's corpus would have it, and the spans in that, each with the space before it."""
    if spacing == "plain":
        return text, [(start - (start < end and text[start - 1 : start] == " "), end) for start, end in spans]
    spaced, moved = "", {0: 0}
    for start, end in pairwise(sorted({0, len(text), *(at for span in spans for at in span)})):
        spaced += f" {part}" if (part := respace(text[start:end], spacing)) else ""
        moved[end] = len(spaced)
    return spaced, [(moved[start], moved[end]) for start, end in spans]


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
    end: int | None = None
    """The token after a text, where that is not `start`."""
    mask: int | None = None
    """Only a masked model has one."""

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

    def tokenize(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> list[TokenizedText]:
        """Each text is tokenized whole, spaced as the model's training text was."""
        spaced = [_respaced(text, each, self.spacing) for text, each in zip(texts, spans, strict=True)]
        encodings, tokenized = self.tokenizer.encode_batch([text for text, _ in spaced], add_special_tokens=False), []
        for (_, places), encoding in zip(spaced, encodings, strict=True):
            # A token that is only a space may come with its offsets trimmed to nothing, just after that space.
            starts, ends = list(zip(*encoding.offsets, strict=True)) or ((), ())
            found = [range(1 + bisect_right(ends, start), 1 + bisect_left(starts, end)) for start, end in places]
            tokenized.append(
                TokenizedText([self.start, *encoding.ids], found, () if self.mask is None else encoding.word_ids)
            )
        return tokenized

    @cached_property
    def spaced(self) -> frozenset[int]:
        """The tokens that begin with a space. A tokenizer of whole words, or one that marks their ends, has none."""
        return frozenset(number for token, number in self.tokenizer.get_vocab().items() if token[:1] in ("Ġ", "▁"))

    def knows(self, text: TokenizedText, span: range) -> bool:
        return bool(span) and all(text.tokens[at] != self.unknown for at in span)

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
            "eos_token": self.start_token if self.end is None else str(self.tokenizer.id_to_token(self.end)),
        }
        if self.unknown is not None:
            names["unk_token"] = str(self.tokenizer.id_to_token(self.unknown))
        conventions = {
            "start": self.start,
            "unknown": self.unknown,
            "line_end": self.line_end,
            "spacing": self.spacing,
            "context": self.context,
        } | ({} if self.end is None else {"end": self.end})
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
        start, end = (
            wrapped.eos_token_id if wrapped.bos_token_id is None else wrapped.bos_token_id,
            wrapped.eos_token_id,
        )
        if masked := is_masked(config.to_dict()) and wrapped.mask_token_id is not None:
            start, end = wrapped.cls_token_id, wrapped.sep_token_id
        if tokenizer is None or tokenizer.get_vocab_size(with_added_tokens=False) < 2:
            raise InputError(
                f"the model in {folder} has no tokenizer that gives character offsets; save its tokenizer.json there."
            )
        if start is None:
            raise InputError(
                f"the tokenizer in {folder} has neither a start nor an end token; use a causal language model."
            )
        context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        if masked:  # RoBERTa has two positions that no token can take.
            context = min(context or 512, wrapped.model_max_length)
        ending = (None if end == start else end, wrapped.mask_token_id if masked else None)
        return Vocabulary(tokenizer, start, wrapped.unk_token_id, None, "plain", context, *ending)


def is_masked(config: Mapping[str, Any]) -> bool:
    """By a model's config.json."""
    return any(name.endswith("ForMaskedLM") for name in config.get("architectures") or ())


def chunks(lines: Iterable[str]) -> Iterator[list[str]]:
    """As many lines as are best tokenized at once."""
    chunk, size = [], 0
    for line in lines:
        chunk.append(line)
        if (size := size + len(line) + 16) >= 16 * PIECE_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
