"""A corpus's two tokenizers, and its pairs as token ids."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

from models.translation.tokens import END, SPECIALS, START
from orchestrator import Context, InputError
from tasks.bpe import fit_bpe
from tasks.mt.corpus import Corpus
from tasks.readers.text import composed

LONGEST_SENTENCE = 1024
"""In tokens, for the test split and for `translate`. A longer line is a document."""
_DROPPED = pa.schema(
    [
        ("split", pa.string()),
        ("line", pa.int64()),
        ("reason", pa.string()),
        ("source", pa.string()),
        ("target", pa.string()),
    ]
)


def _tidy(text: str) -> str:
    """One space between words, whatever stood there. Scorers split on white space too."""
    return composed(" ".join(text.split()))


@dataclass(frozen=True)
class Subwords:
    source: Tokenizer
    target: Tokenizer

    @classmethod
    def load(cls, folder: Path) -> Self:
        both = cls(*(Tokenizer.from_file(str(folder / f"{side}-tokenizer.json")) for side in ("source", "target")))
        both.source.encode_special_tokens = both.target.encode_special_tokens = True  # `[end]` in a text is just text.
        return both

    def save(self, folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        self.source.save(str(folder / "source-tokenizer.json"), pretty=False)
        self.target.save(str(folder / "target-tokenizer.json"), pretty=False)

    def spell(self, ids: Sequence[int]) -> str:
        """Target tokens as text, with the space that begins a word."""
        return str(self.target.decode(ids, skip_special_tokens=False))


def encode(tokenizer: Tokenizer, sentences: Sequence[str]) -> list[list[int]]:
    """With start and end tokens."""
    return [[START, *each.ids, END] for each in tokenizer.encode_batch_fast([_tidy(text) for text in sentences])]


def write_corpus(corpus: Corpus, context: Context) -> None:
    found = corpus.read()
    subwords = Subwords(
        *(
            fit_bpe((_tidy(str(pair[side])) for pair in found["train"]), corpus.vocabulary, SPECIALS, prefix_space=True)
            for side in (1, 2)
        )
    )
    subwords.save(context.folder / "tokens")
    pairs, dropped, summary = [], [], []
    for split, read in found.items():
        limit = LONGEST_SENTENCE if split == "test" else corpus.max_length
        sources, targets = (
            encode(subwords.source, [pair[1] for pair in read]),
            encode(subwords.target, [pair[2] for pair in read]),
        )
        kept, reasons = [], Counter[str]()
        for (line, source, target), *ids in zip(read, sources, targets, strict=True):
            reason = "empty side" if not (source and target) else "too long" if max(map(len, ids)) > limit else None
            if reason:
                reasons[reason] += 1
                dropped.append({"split": split, "line": line, "reason": reason, "source": source, "target": target})
            else:
                kept.append(ids)
                pairs.append({"split": split, "source": source, "target": target})
        if not kept:
            raise InputError(
                f"no {split} pair has text on both sides within {limit} tokens; raise `max_length` or `vocabulary`."
            )
        pq.write_table(
            pa.table(list(zip(*kept, strict=True)), ["source", "target"]),
            context.folder / "tokens" / f"{split}.parquet",
        )
        summary.append(
            {
                "split": split,
                "pairs": len(kept),
                "too_long": reasons["too long"],
                "empty_side": reasons["empty side"],
                "target_tokens": sum(len(target) - 1 for _, target in kept),
            }
        )
        (context.note if reasons else print)(
            f"{split}: kept {len(kept):,} pairs; "
            f"dropped {reasons['too long']:,} of over {limit} tokens and {reasons['empty side']:,} with an empty side."
        )
        context.log({f"{split}_pairs": len(kept), f"{split}_dropped": reasons.total()})
    context.save("pairs", pairs)
    context.save("dropped", pa.Table.from_pylist(dropped, _DROPPED))
    context.save("summary", summary)
