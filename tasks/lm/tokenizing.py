"""Fits a corpus's tokenizer, and streams its text into files of token ids."""

import gzip
import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from orchestrator import Context, InputError
from tasks.bpe import fit_bpe
from tasks.lm.corpus import BPE_SIZE, SPLITS, Corpus
from tasks.lm.hub import folder_of
from tasks.lm.spacing import Spacing
from tasks.lm.vocabulary import PIECE_CHARACTERS, Vocabulary

END, UNKNOWN = "<eos>", "<unk>"
CHARACTERS_AT_ONCE = 1 << 20
SPACING_SAMPLE_LINES = 2000
NOTED_OVERLAP = 0.01
"""Headings and the like recur in any corpus."""
_WORD_START = re.compile(r"(?<=\S) (?=\S)")


def write_corpus(corpus: Corpus, context: Context) -> None:
    first = next(split for split in SPLITS if corpus.has(split))
    spacing = _spacing_of(corpus.lines(first)) if corpus.spacing == "auto" else corpus.spacing
    vocabulary = _vocabulary(corpus, spacing)
    vocabulary.save(context.folder / "tokenizer")
    (context.folder / "splits").mkdir()
    dtype = np.min_scalar_type(vocabulary.size - 1).newbyteorder("<")
    summary: list[dict[str, Any]] = []
    for split in filter(corpus.has, SPLITS):
        limit = corpus.max_tokens if split == "train" else None
        tokens = unknown = 0
        with (context.folder / "splits" / f"{split}.tokens").open("wb") as file:
            np.array([vocabulary.start], dtype).tofile(file)
            for chunk in chunks(corpus.lines(split)):
                ids = np.array(vocabulary.encode_lines(chunk), dtype)[: None if limit is None else limit - tokens]
                ids.tofile(file)
                tokens, unknown = tokens + len(ids), unknown + int((ids == vocabulary.unknown).sum())
                if tokens == limit:
                    break
        if not tokens:
            raise InputError(f"the {split} text is empty; name a file with text in it.")
        if split != "train":  # Kept as text too, so that models with other tokenizers can be tested on it.
            with gzip.GzipFile(context.folder / "splits" / f"{split}.txt.gz", "wb", 1, mtime=0) as text:
                text.writelines(f"{line}\n".encode() for line in corpus.lines(split))
        summary.append(
            {"split": split, "tokens": tokens, "unknown": unknown, "vocabulary": vocabulary.size, "spacing": spacing}
        )
        context.log({f"{split}_tokens": tokens})
    (context.folder / "splits" / "format.json").write_text(json.dumps({"dtype": dtype.str}), encoding="utf-8")
    repeated = _repeated_lines(corpus)
    for split, (count, share) in repeated.items():
        if share > NOTED_OVERLAP:
            context.note(f"{count:,} {split} lines, {share:.0%} of that text, also occur in training.")
    context.save("summary", [row | {"also_in_train": repeated.get(row["split"], [None])[0]} for row in summary])


def read_tokens(corpus: Path, split: str) -> NDArray[np.integer]:
    """A split's ids after one start token, mapped into memory. A split that the corpus lacks has only that token."""
    path = corpus / "splits" / f"{split}.tokens"
    dtype = json.loads((corpus / "splits" / "format.json").read_bytes())["dtype"]
    return np.memmap(path, dtype, "r") if path.exists() else np.zeros(1, dtype)


def chunks(lines: Iterable[str]) -> Iterator[list[str]]:
    chunk, size = [], 0
    for line in lines:
        chunk.append(line)
        if (size := size + len(line) + 16) >= CHARACTERS_AT_ONCE:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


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


def _repeated_lines(corpus: Corpus) -> dict[str, tuple[int, float]]:
    """For each other split: how many of its lines also occur in training, and their share of its characters."""
    held = {split: Counter(filter(None, corpus.lines(split))) for split in SPLITS[1:] if corpus.has(split)}
    trained = corpus.lines("train") if held else ()
    common = {line for line in trained if any(line in counts for counts in held.values())}
    return {
        split: (
            sum(counts[line] for line in common),
            sum(counts[line] * len(line) for line in common) / sum(len(line) for line in counts.elements()),
        )
        for split, counts in held.items()
    }


def _spacing_of(lines: Iterable[str]) -> Spacing:
    marks = [before for line in islice(lines, SPACING_SAMPLE_LINES) for before in re.findall(r"(.)[,.](?: |$)", line)]
    return "wikitext" if marks.count(" ") > len(marks) / 2 else "plain"


def _vocabulary(corpus: Corpus, spacing: Spacing) -> Vocabulary:
    choice = corpus.tokenizer
    if choice.name:
        existing = Vocabulary.of(folder_of(choice.name, weights=False))
        return Vocabulary(existing.tokenizer, existing.start, existing.unknown, existing.line_end, spacing, None)
    if choice.kind == "bpe":
        tokenizer = fit_bpe(_in_pieces(corpus.lines("train")), choice.size or BPE_SIZE, [END], prefix_space=False)
        return Vocabulary(tokenizer, 0, None, 0, spacing, None)
    tokenizer = Tokenizer(models.WordLevel(unk_token=UNKNOWN))
    words = pre_tokenizers.Split(Regex(r"\w+|[^\w\s]"), "removed", invert=True)
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit() if spacing == "wikitext" else words
    tokenizer.train_from_iterator(
        _in_pieces(corpus.lines("train")), trainers.WordLevelTrainer(vocab_size=1 << 31, show_progress=False)
    )
    by_frequency = sorted(counted := tokenizer.get_vocab(), key=counted.__getitem__)
    entries = list(dict.fromkeys([END, UNKNOWN, *by_frequency]))[: choice.size]
    tokenizer.model = models.WordLevel({word: number for number, word in enumerate(entries)}, UNKNOWN)
    return Vocabulary(tokenizer, 0, 1, 0, spacing, None)
