"""Fits a corpus's tokenizer, and streams its text into files of token ids."""

import gzip
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from orchestrator import Context, InputError
from tasks.data.tokenizers import PIECE_CHARACTERS, Spacing, Vocabulary, chunks, fit_bpe

END, UNKNOWN = "<eos>", "<unk>"
SPACING_SAMPLE_LINES = 2000
NOTED_OVERLAP = 0.01
"""Headings and the like recur in any corpus."""
_WORD_START = re.compile(r"(?<=\S) (?=\S)")


Lines = Mapping[str, Callable[[], Iterator[str]]]
"""For each split that a corpus has, the function that reads it."""


def write_splits(splits: Lines, vocabulary: Vocabulary, max_tokens: int | None, context: Context) -> None:
    (folder := context.folder / "splits").mkdir()
    dtype = np.min_scalar_type(vocabulary.size - 1).newbyteorder("<")
    (folder / "format.json").write_text(json.dumps({"dtype": dtype.str}), encoding="utf-8")
    summary: list[dict[str, Any]] = []
    for split, lines in splits.items():
        limit = max_tokens if split == "train" else None
        tokens = unknown = 0
        with (folder / f"{split}.tokens").open("wb") as file:
            np.array([vocabulary.start], dtype).tofile(file)
            for chunk in chunks(lines()):
                ids = np.array(vocabulary.encode_lines(chunk), dtype)[: None if limit is None else limit - tokens]
                ids.tofile(file)
                tokens, unknown = tokens + len(ids), unknown + int((ids == vocabulary.unknown).sum())
                if tokens == limit:
                    break
        if not tokens:
            raise InputError(f"the {split} text is empty; name a file with text in it.")
        if split != "train":  # Kept as text too, so that models with other tokenizers can be tested on it.
            with gzip.GzipFile(folder / f"{split}.txt.gz", "wb", 1, mtime=0) as text:
                text.writelines(f"{line}\n".encode() for line in lines())
        summary.append({"split": split, "tokens": tokens, "unknown": unknown})
        context.log({f"{split}_tokens": tokens})
    repeated, constant = _repeated_lines(splits), {"vocabulary": vocabulary.size, "spacing": vocabulary.spacing}
    for split, (count, share) in repeated.items():
        if share > NOTED_OVERLAP:
            context.note(f"{count:,} {split} lines, {share:.0%} of that text, also occur in training.")
    context.save(
        "summary", [row | constant | {"also_in_train": repeated.get(row["split"], [None])[0]} for row in summary]
    )


def _in_pieces(lines: Iterable[str]) -> Iterator[str]:
    """Long lines cut before a word's space, where a new tokenizer cuts anyway."""
    for line in lines:
        start = 0
        while len(line) - start > PIECE_CHARACTERS:
            found = _WORD_START.search(line, start + PIECE_CHARACTERS // 2, start + PIECE_CHARACTERS)
            end = found.start() if found else start + PIECE_CHARACTERS
            yield line[start:end]
            start = end
        yield line[start:]


def _repeated_lines(splits: Lines) -> dict[str, tuple[int, float]]:
    """For each other split: how many of its lines also occur in training, and their share of its characters."""
    held = {split: Counter(filter(None, lines())) for split, lines in splits.items() if split != "train"}
    trained = splits["train"]() if held and "train" in splits else ()
    common = {line for line in trained if any(line in counts for counts in held.values())}
    return {
        split: (
            sum(counts[line] for line in common),
            sum(counts[line] * len(line) for line in common) / sum(len(line) for line in counts.elements()),
        )
        for split, counts in held.items()
    }


def spacing_of(lines: Iterable[str]) -> Spacing:
    marks = [before for line in islice(lines, SPACING_SAMPLE_LINES) for before in re.findall(r"(.)[,.](?: |$)", line)]
    return "wikitext" if marks.count(" ") > len(marks) / 2 else "plain"


def fit_vocabulary(lines: Iterable[str], kind: str, size: int | None, spacing: Spacing) -> Vocabulary:
    if kind == "bpe" and size:
        return Vocabulary(fit_bpe(_in_pieces(lines), size, [END], prefix_space=False), 0, None, 0, spacing, None)
    tokenizer = Tokenizer(models.WordLevel(unk_token=UNKNOWN))
    words = pre_tokenizers.Split(Regex(r"\w+|[^\w\s]"), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit() if spacing == "wikitext" else words
    tokenizer.train_from_iterator(_in_pieces(lines), trainers.WordLevelTrainer(vocab_size=1 << 31, show_progress=False))
    by_frequency = sorted(counted := tokenizer.get_vocab(), key=counted.__getitem__)
    entries = list(dict.fromkeys([END, UNKNOWN, *by_frequency]))[:size]
    tokenizer.model = models.WordLevel({word: number for number, word in enumerate(entries)}, UNKNOWN)
    return Vocabulary(tokenizer, 0, 1, 0, spacing, None)
