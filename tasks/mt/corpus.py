"""`mt.corpus`: sentence pairs, with a subword vocabulary for each language."""

from collections import Counter
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from models.translation import SPECIALS
from orchestrator import Context, File, FileOrFolder, InputError, Params, Task
from tasks.data.text import Amount, hold_out, is_amount
from tasks.data.tokenizers import fit_bpe
from tasks.fields import Seed, about
from tasks.mt.pairs import (
    TED_ARCHIVE,
    TED_PAIRS,
    Pairs,
    generated_pairs,
    read_aligned,
    read_table_of_pairs,
    ted_files,
)
from tasks.mt.subwords import LONGEST_SENTENCE, Subwords, encode, tidy

SPLITS = ("train", "valid", "test")
_DROPPED = {"split": "string", "line": "int64", "reason": "string", "source": "string", "target": "string"}


class Aligned(Params):
    source: File
    """One sentence on each line, plain or compressed."""
    target: File
    """Their translations, line for line."""


class Corpus(Task, name="mt.corpus", version=1, tables=["summary", "pairs", "dropped"]):
    """Prepare sentence pairs for translation."""

    source: Literal["ted", "generated"] | None = None
    """A corpus by name. `generated` is toy data made by rule."""
    pair: Annotated[str, Field(pattern=r"^[a-z]+-[a-z]+$")] | None = None
    """For TED: pt-en, ru-en or tr-en."""
    path: FileOrFolder | None = None
    """For TED: its archive or an unpacked folder, in place of the download."""
    train: Aligned | File | None = None
    """Your own pairs, in place of `source`: {source: FILE, target: FILE}, or one table."""
    valid: Amount | Aligned | File | None = None
    """Likewise; or a count or share of `train`'s pairs to hold out."""
    test: Amount | Aligned | File | None = None
    columns: Annotated[list[str] | list[PositiveInt], Field(min_length=2, max_length=2)] | None = None
    """A table's source and target, by name or by number from 1. By default source and target, or the only two."""
    seed: Seed = 0
    """Decides what is held out."""
    vocabulary: Annotated[int, Field(ge=260)] = 8192
    """Subwords for each language at most, fitted on the training split."""
    max_length: Annotated[int, Field(ge=3)] = 40
    """Training leaves out pairs with more tokens on a side, start and end included, also from its validation loss."""
    max_pairs: PositiveInt | None = None
    """Read only this many pairs of each split."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if bool(self.source) == bool(self.train) or (self.source and (self.valid or self.test)):
            raise InputError("give either `source`, or your own pairs as `train`, `valid` and `test`.")
        if (self.source == "ted") != bool(self.pair) or (self.path and self.source != "ted"):
            raise InputError("`pair` and `path` go with `source: ted`, which needs a `pair`.")
        if self.pair and not self.path and self.pair not in TED_PAIRS:
            raise InputError(f"choose from {', '.join(TED_PAIRS)}, or give a `path` that has this pair.", field="pair")
        return self

    def inapplicable(self) -> list[str]:
        return [] if is_amount(self.valid) or is_amount(self.test) else ["seed"]

    def has(self, split: str) -> bool:
        return bool(self.source or getattr(self, split))

    def fetch(self) -> None:
        if self.source == "ted" and not self.path:
            TED_ARCHIVE.fetch()

    def check(self) -> None:
        if self.path or self.train:
            self.read()

    def read(self) -> dict[str, Pairs]:
        if self.source == "generated":
            found = {
                split: [(number, *pair) for number, pair in enumerate(generated_pairs(split), 1)] for split in SPLITS
            }
        elif self.pair:
            with ted_files(self.path.path if self.path else TED_ARCHIVE.fetch(), self.pair) as files:
                found = {split: read_aligned(*both) for split, both in files.items()}
        else:
            given = {split: getattr(self, split) for split in filter(self.has, SPLITS)}
            found = {split: [] if is_amount(each) else _own(each, split, self.columns) for split, each in given.items()}
            if any(map(is_amount, given.values())):
                pairs, found["train"] = found["train"], []
                split_of = hold_out((source for _, source, _ in pairs), self.valid, self.test, self.seed)
                for pair in pairs:
                    found[split_of(pair[1])].append(pair)
        return {split: pairs[: self.max_pairs] for split, pairs in found.items()}

    def run(self, context: Context) -> None:

        import pyarrow as pa
        import pyarrow.parquet as pq

        found = self.read()
        subwords = Subwords(
            *(
                fit_bpe(
                    (tidy(str(pair[side])) for pair in found["train"]), self.vocabulary, SPECIALS, prefix_space=True
                )
                for side in (1, 2)
            )
        )
        subwords.save(context.folder / "tokens")
        if isinstance(self.train, File):
            context.note("The first training pair is “{1}” → “{2}”.".format(*found["train"][0]))
        pairs, dropped, summary, trained = [], [], [], {tidy(source) for _, source, _ in found["train"]}
        for split, read in found.items():
            limit = LONGEST_SENTENCE if split == "test" else self.max_length
            sources = encode(subwords.source, [pair[1] for pair in read])
            targets = encode(subwords.target, [pair[2] for pair in read])
            kept, reasons = [], Counter[str]()
            for (line, source, target), *ids in zip(read, sources, targets, strict=True):
                reason = "empty side" if not (source and target) else "too long" if max(map(len, ids)) > limit else None
                if reason:
                    reasons[reason] += 1
                    dropped.append({"split": split, "line": line, "reason": reason, "source": source, "target": target})
                else:
                    kept.append(ids)
                    pairs.append({"split": split, "source": source, "target": target, "line": line})
            if not kept:
                raise InputError(
                    f"no {split} pair has two sides within {limit} tokens; raise `max_length` or `vocabulary`."
                )
            pq.write_table(
                pa.table(list(zip(*kept, strict=True)), ["source", "target"]),
                context.folder / "tokens" / f"{split}.parquet",
            )
            overlap = None if split == "train" else sum(tidy(source) in trained for _, source, _ in read)
            summary.append(
                {
                    "split": split,
                    "pairs": len(kept),
                    "too_long": reasons["too long"],
                    "empty_side": reasons["empty side"],
                    "target_tokens": sum(len(target) - 1 for _, target in kept),
                    "also_in_train": overlap,
                }
            )
            (context.note if reasons else print)(
                f"{split}: kept {len(kept):,} pairs; "
                f"dropped {reasons['too long']:,} of over {limit} tokens "
                f"and {reasons['empty side']:,} with an empty side."
                + " Evaluations still translate the long ones."
                * (split == "valid" and reasons["too long"] > 0)
            )
            if overlap:
                context.note(
                    f"{split}: {overlap:,} of {len(read):,} sources also occur in training, which flatters scores."
                )
            context.log({f"{split}_pairs": len(kept), f"{split}_dropped": reasons.total()})
        context.save("pairs", pairs)
        context.save("dropped", pa.Table.from_pylist(dropped, pa.schema(_DROPPED)))
        context.save("summary", summary)


def _own(given: Aligned | File, split: str, columns: list[str] | list[int] | None) -> Pairs:
    with about(split):
        pairs = (
            read_aligned(given.source.path, given.target.path)
            if isinstance(given, Aligned)
            else read_table_of_pairs(given.path, columns)
        )
        if not any(source and target for _, source, target in pairs):
            raise InputError("there is no pair with text on both sides; name files with sentences in them.")
    return pairs
