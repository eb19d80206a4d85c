"""`mt.corpus`: sentence pairs, with a subword vocabulary for each language."""

import tempfile
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator
from tokenizers import Tokenizer

from models.translation import SPECIALS
from orchestrator import Context, File, FileOrFolder, InputError, Params, Task
from tasks.data.text import Amount, hold_out, is_amount
from tasks.data.tokenizers import fit_bpe
from tasks.fields import Seed, about
from tasks.mt.pairs import (
    TED_ARCHIVE,
    TED_PAIRS,
    Pair,
    generated_pairs,
    read_aligned,
    read_table_of_pairs,
    ted_files,
)
from tasks.mt.subwords import LONGEST_SENTENCE, Subwords, encode, tidy

SPLITS = ("train", "valid", "test")
BATCH_PAIRS = 10_000
FITTED_PAIRS = 1_000_000
"""At most, evenly spread, to fit the subwords on."""
Write = Callable[[Sequence[Sequence[Any]]], None]
_READ = {"line": "int64", "source": "string", "target": "string"}
_PAIRS = {"split": "string", "source": "string", "target": "string", "line": "int64"}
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
    shared_vocabulary: bool = False
    """One vocabulary of that size for both languages."""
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
            deque(self.read(), 0)

    def read(self) -> Iterator[tuple[str, Pair]]:
        """Each pair with its split. Nothing is held in memory."""
        counts = Counter[str]()
        for split, pair in self._all_pairs():
            counts[split] += 1
            if counts[split] <= (self.max_pairs or counts[split]):
                yield split, pair

    def _all_pairs(self) -> Iterator[tuple[str, Pair]]:
        if self.source == "generated":
            yield from ((split, (n, *pair)) for split in SPLITS for n, pair in enumerate(generated_pairs(split), 1))
        elif self.pair:
            with ted_files(self.path.path if self.path else TED_ARCHIVE.fetch(), self.pair) as files:
                yield from ((split, pair) for split, both in files.items() for pair in read_aligned(*both))
        else:
            if is_amount(self.valid) or is_amount(self.test):
                split_of = hold_out((source for _, source, _ in self._own("train")), self.valid, self.test, self.seed)
                yield from ((split_of(pair[1]), pair) for pair in self._own("train"))
            else:
                yield from (("train", pair) for pair in self._own("train"))
            for split in ("valid", "test"):
                if isinstance(getattr(self, split), Aligned | File):
                    yield from ((split, pair) for pair in self._own(split))

    def _own(self, split: str) -> Iterator[Pair]:
        given, has_text = getattr(self, split), False
        with about(split):
            for pair in (
                read_aligned(given.source.path, given.target.path)
                if isinstance(given, Aligned)
                else read_table_of_pairs(given.path, self.columns)
            ):
                has_text = has_text or all(pair)
                yield pair
            if not has_text:
                raise InputError("there is no pair with text on both sides; name files with sentences in them.")

    def run(self, context: Context) -> None:
        with tempfile.TemporaryDirectory(dir=context.folder) as folder:
            found = _Spilled(Path(folder), self.read(), filter(self.has, SPLITS))
            subwords = self._fit(found)
            subwords.save(context.folder / "tokens")
            if isinstance(self.train, File):
                context.note("The first training pair is “{1}” → “{2}”.".format(*next(found["train"])))
            held_out = {tidy(source) for split in list(found.counts)[1:] for _, source, _ in found[split]}
            trained = held_out.intersection(tidy(source) for _, source, _ in found["train"])
            with (
                _writer(context.folder / "pairs.parquet", _PAIRS) as keep,
                _writer(context.folder / "dropped.parquet", _DROPPED) as drop,
            ):
                summary = [self._encode(split, found[split], subwords, keep, drop, context) for split in found.counts]
            for row in summary:
                split, count = row["split"], found.counts[row["split"]]
                overlap = None if split == "train" else sum(tidy(source) in trained for _, source, _ in found[split])
                row["also_in_train"] = overlap
                if overlap:
                    context.note(
                        f"{split}: {overlap:,} of {count:,} sources also occur in training, which flatters scores."
                    )
        context.save("summary", summary)

    def _fit(self, found: "_Spilled") -> Subwords:
        def fit(*sides: int) -> Tokenizer:
            pairs = islice(found["train"], 0, None, -(-found.counts["train"] // FITTED_PAIRS))
            texts = (tidy(str(pair[side])) for pair in pairs for side in sides)
            return fit_bpe(texts, self.vocabulary, SPECIALS, prefix_space=True)

        return Subwords(*[fit(1, 2)] * 2) if self.shared_vocabulary else Subwords(fit(1), fit(2))

    def _encode(
        self, split: str, pairs: Iterator[Pair], subwords: Subwords, keep: Write, drop: Write, context: Context
    ) -> dict[str, Any]:
        """Returns the split's row of the summary."""
        import pyarrow as pa

        limit, counts = LONGEST_SENTENCE if split == "test" else self.max_length, Counter[str]()
        schema = dict.fromkeys(["source", "target"], pa.list_(pa.int64()))
        with _writer(context.folder / "tokens" / f"{split}.parquet", schema) as write_ids:
            while batch := list(islice(pairs, BATCH_PAIRS)):
                sources = encode(subwords.source, [pair[1] for pair in batch])
                targets = encode(subwords.target, [pair[2] for pair in batch])
                kept, dropped, kept_ids = [], [], []
                for (line, source, target), *ids in zip(batch, sources, targets, strict=True):
                    if not (source and target) or max(map(len, ids)) > limit:
                        dropped.append((split, line, "too long" if source and target else "empty side", source, target))
                    else:
                        kept.append((split, source, target, line))
                        kept_ids.append(ids)
                counts.update(row[2] for row in dropped)
                counts.update(pairs=len(kept), tokens=sum(len(target) - 1 for _, target in kept_ids))
                keep(kept)
                drop(dropped)
                write_ids(kept_ids)
        kept_pairs, too_long, empty = counts["pairs"], counts["too long"], counts["empty side"]
        if not kept_pairs:
            raise InputError(
                f"no {split} pair has two sides within {limit} tokens; raise `max_length` or `vocabulary`."
            )
        (context.note if too_long or empty else print)(
            f"{split}: kept {kept_pairs:,} pairs; dropped {too_long:,} of over {limit} tokens and {empty:,} with an "
            "empty side." + " Evaluations still translate the long ones." * (split == "valid" and too_long > 0)
        )
        context.log({f"{split}_pairs": kept_pairs, f"{split}_dropped": too_long + empty})
        figures = {"pairs": kept_pairs, "too_long": too_long, "empty_side": empty, "target_tokens": counts["tokens"]}
        return {"split": split} | figures


class _Spilled:
    """Each split's pairs on disk, so that the user's files are read just once for the several passes."""

    def __init__(self, folder: Path, pairs: Iterator[tuple[str, Pair]], splits: Iterable[str]) -> None:
        self._folder, self.counts = folder, dict.fromkeys(splits, 0)
        with ExitStack() as files:
            writers = {split: files.enter_context(_writer(folder / split, _READ)) for split in self.counts}
            while batch := list(islice(pairs, BATCH_PAIRS)):
                for split, write in writers.items():
                    write(own := [pair for of, pair in batch if of == split])
                    self.counts[split] += len(own)

    def __getitem__(self, split: str) -> Iterator[Pair]:
        import pyarrow.parquet as pq

        with pq.ParquetFile(self._folder / split) as file:
            for group in range(file.num_row_groups):
                yield from zip(*file.read_row_group(group).to_pydict().values(), strict=True)


@contextmanager
def _writer(path: Path, columns: Mapping[str, Any]) -> Iterator[Write]:
    """Yields a function that adds rows to a Parquet file."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    schema = pa.schema(columns)
    with path.open("wb") as file, pq.ParquetWriter(file, schema, compression="zstd", write_page_checksum=True) as out:
        yield lambda rows: out.write_table(pa.table(list(zip(*rows, strict=True)), schema=schema)) if rows else None
