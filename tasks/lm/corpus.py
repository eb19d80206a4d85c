"""`lm.corpus`: text, as tokens that a training can map into memory."""

import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import PositiveInt, ValidationInfo, field_validator, model_validator

from orchestrator import Context, File, FileOrFolder, InputError, JobError, Params, Task, Unkeyed
from tasks.data.downloads import trouble_of, with_retries
from tasks.data.tables import RECORD_FORMATS, column_name, read_rows, records
from tasks.data.text import MATERIALS, Amount, composed, format_of, hold_out, is_amount, lines
from tasks.data.tokenizers import Vocabulary
from tasks.fields import Seed, Several, about, or_its_kind
from tasks.loading.hub import HubModel, find_model, folder_of

SPLITS = ("train", "valid", "test")
DELIMITED = (".csv", ".tsv", ".xlsx")
CHECKED_BYTES = 16 << 20
BPE_SIZE = 8192
SMALLEST_BPE = 257


class TokenizerChoice(Params):
    kind: Literal["bpe", "word", "pretrained"] = "bpe"
    """Byte-level BPE or whole words, both fitted on the training split; or an existing tokenizer."""
    size: PositiveInt | None = None
    """Entries at most. By default 8192 for BPE, and every word of the training split for words."""
    revision: Annotated[str | None, Unkeyed] = None
    """For a hub `name`: its branch, tag or commit."""
    name: HubModel | FileOrFolder | None = None
    """For `pretrained`: a model on the hub, or its folder."""

    @field_validator("name", mode="plain", json_schema_input_type=str | None)
    @classmethod
    def _find(cls, given: Any, info: ValidationInfo) -> Any:
        return find_model(given, info.data.get("revision"))

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("name") and not given.get("kind"):
            return given | {"kind": "pretrained"}
        if isinstance(given, dict) and given.get("kind") in ("bpe", None) and given.get("size") == BPE_SIZE:
            return given | {"size": None}  # Writing out the default must not change the key.
        return given

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.kind == "pretrained") != (self.name is not None) or (self.name and self.size):
            raise InputError("an existing tokenizer has a `name` and no `size`, and a new one has no `name`.")
        if self.size and self.size < (least := SMALLEST_BPE if self.kind == "bpe" else 3):
            raise InputError(f"this kind of tokenizer needs at least {least} entries; raise it.", field="size")
        return self


class Corpus(Task, name="lm.corpus", version=1, tables=["summary"]):
    """Tokenize text for training and testing language models."""

    source: Literal["wikitext-2", "wikitext-103", "wikitext-2-raw", "wikitext-103-raw", "generated"] | None = None
    """A corpus by name. `generated` is toy text made by rule, in which lists of nouns are repeated."""
    path: FileOrFolder | None = None
    """For WikiText: a folder with its files, in place of the download."""
    train: Several[File] = []
    """Your own text, in place of `source`: text files, or tables with a column `text`."""
    valid: Amount | Several[File] = []
    """Text to validate on, or a count or share of `train`'s lines to hold out. Without it, `best` is `last`."""
    test: Amount | Several[File] = []
    """Text for `lm.perplexity`, or a count or share to hold out."""
    seed: Seed = 0
    """Decides what is held out."""
    tokenizer: Annotated[TokenizerChoice, or_its_kind(TokenizerChoice)] = TokenizerChoice()
    """How text is cut into tokens."""
    max_tokens: PositiveInt | None = None
    """Keep only the beginning of the training split."""
    spacing: Literal["auto", "plain", "wikitext"] = "auto"
    """Whether punctuation has spaces around it, as in WikiText. Models inherit this, and get vignettes spaced alike."""

    @model_validator(mode="after")
    def _one_origin(self) -> Self:
        if bool(self.source) == bool(self.train or self.valid or self.test):
            raise InputError("give either `source`, or files as `train`, `valid` and `test`.")
        if self._holds_out() and not self.train:
            raise InputError("a count or share is held out of this; add it.", field="train")
        if not self.source and not self.train and self.tokenizer.kind != "pretrained":
            raise InputError("a new tokenizer is fitted on this; add it, or name an existing tokenizer.", field="train")
        if self.path and self.source in (None, "generated"):
            raise InputError("this is a local copy of WikiText; for text of your own, use `train`.", field="path")
        return self

    def inapplicable(self) -> list[str]:
        return [] if is_amount(self.valid) or is_amount(self.test) else ["seed"]

    def has(self, split: str) -> bool:
        return bool(self.source or getattr(self, split))

    def lines(self, split: str) -> Iterator[str]:
        """WikiText keeps its blank lines, which published perplexities count. In other text they are skipped."""
        if self.source == "generated":
            yield from generated_lines(split)
        elif self.source:
            for path in wikitext_files(self.source, split, self.path.path if self.path else None):
                yield from (line for text in _texts_in(path) for line in _lines_of(text))
        elif not self._holds_out() or (split != "train" and not is_amount(getattr(self, split))):
            yield from (line for text in _texts_of(getattr(self, split)) for line in _lines_of(text) if line)
        else:
            valid, test = (each if isinstance(each, int | float) else 0 for each in (self.valid, self.test))
            split_of = _held_out(tuple(self.train), valid or None, test or None, self.seed)
            for text in _texts_of(self.train):
                if split_of(text) == split:
                    yield from filter(None, _lines_of(text))

    def _holds_out(self) -> bool:
        return is_amount(self.valid) or is_amount(self.test)

    def flaw_in(self, result: Path) -> str | None:
        files = [file for split in SPLITS if not is_amount(given := getattr(self, split)) for file in given]
        tables = [file.path.name for file in files if format_of(file.path) in (*DELIMITED, ".json")]
        return f"took {tables[0]} for plain text" if tables else None

    def fetch(self) -> None:
        if self.source and self.source != "generated" and not self.path:
            for split in SPLITS:
                wikitext_files(self.source, split, None)
        if isinstance(self.tokenizer.name, HubModel):
            self.tokenizer.name.folder(weights=False)

    def check(self) -> None:
        if self._holds_out() and sum(file.path.stat().st_size for file in self.train) > CHECKED_BYTES:
            return  # Finding the held-out lines takes a pass over all the text.
        for split in SPLITS:
            with about("path" if self.path else split):
                if (self.path or getattr(self, split)) and not any(self.lines(split)):
                    raise InputError(f"the {split} text is empty; name a file with text in it.")

    def run(self, context: Context) -> None:
        from tasks.lm import tokenizing

        splits, choice = {split: partial(self.lines, split) for split in SPLITS if self.has(split)}, self.tokenizer
        spacing = tokenizing.spacing_of(next(iter(splits.values()))()) if self.spacing == "auto" else self.spacing
        if choice.name:
            vocabulary = replace(Vocabulary.of(folder_of(choice.name, weights=False)), spacing=spacing, context=None)
        else:
            size = choice.size or (BPE_SIZE if choice.kind == "bpe" else None)
            vocabulary = tokenizing.fit_vocabulary(splits["train"](), choice.kind, size, spacing)
        vocabulary.save(context.folder / "tokenizer")
        tokenizing.write_splits(splits, vocabulary, self.max_tokens, context)


@lru_cache(maxsize=1)
def _held_out(train: tuple[File, ...], valid: Any, test: Any, seed: int) -> Callable[[str], str]:
    return hold_out(_texts_of(train), valid, test, seed)


def _texts_of(files: Iterable[File]) -> Iterator[str]:
    return (text for file in files for text in _texts_in(file.path) if text.strip())


def _texts_in(path: Path) -> Iterator[str]:
    """A text file's lines, or the cells of a table's column `text`."""
    if format_of(path) in DELIMITED:
        yield from (row.cells["text"] for row in read_rows(path, ["text"]))
    elif format_of(path) not in RECORD_FORMATS:
        yield from lines(path)
    else:
        for number, record in records(path):  # As they are, since WikiText's begin with a space.
            cells = record.items() if isinstance(record, dict) else [("text", record)]
            texts = [cell for name, cell in cells if column_name(name) == "text"]
            if len(texts) != 1 or not isinstance(texts[0], str | None):
                raise InputError(f"{path}:{number}: no column text that holds text; the table needs one.")
            yield composed(texts[0] or "")


def _lines_of(text: str) -> Iterator[str]:
    return (line.rstrip() for line in text.removesuffix("\n").split("\n"))


WIKITEXT_REPOSITORY = "Salesforce/wikitext"
WIKITEXT_REVISION = "b08601e04326c79dfdd32d625aee71d232d685c3"


def wikitext_files(source: str, split: str, folder: Path | None) -> list[Path]:
    """WikiText (Merity et al. 2016, CC BY-SA 3.0), in a local folder or from the hub."""
    name = "validation" if split == "valid" else split
    if folder is None:
        parts = 2 if source.startswith("wikitext-103") and split == "train" else 1
        return [_download(f"{source}-v1/{name}-{part:05d}-of-{parts:05d}.parquet") for part in range(parts)]
    for inside in (folder, folder / source, folder / f"{source}-v1"):
        for pattern in (f"wiki.{split}.*", f"{name}-*.parquet", f"{split}.txt*"):
            if found := sorted(inside.glob(pattern)):
                return found if "parquet" in pattern else found[:1]
    raise InputError(
        f"{folder} holds neither wiki.{split}.tokens nor {name}-*.parquet; name the folder with WikiText's files."
    )


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(
            with_retries(
                lambda: hf_hub_download(WIKITEXT_REPOSITORY, name, repo_type="dataset", revision=WIKITEXT_REVISION)
            )
        )
    except Exception as error:  # Those of its HTTP and Xet clients have no common base.
        raise JobError(
            f"cannot download {name} from the data set {WIKITEXT_REPOSITORY} ({trouble_of(error)}); "
            "get WikiText another way and give its folder as `path`."
        ) from None


GENERATED_LINES = {"train": 20_000, "valid": 200, "test": 200}
LIST_LENGTH = 4
"""Every line then has 36 word tokens.

With that context the lists keep their places, and copying is learnt in seconds.
"""


def generated_lines(split: str) -> Iterator[str]:
    """Toy text made by rule: short lists of nouns that come again, as in a vignette."""
    preface, _, prompt = lines(MATERIALS / "frame.txt")
    generator, nouns = (
        random.Random(split),
        [noun for line in lines(MATERIALS / "arbitrary.txt") for noun in line.split(", ")],
    )
    for _ in range(GENERATED_LINES[split]):
        listed = ", ".join(generator.sample(nouns, LIST_LENGTH))
        yield f"{preface} {listed}. {prompt} {listed}."
