"""The files of token ids that corpora write and trainings map into memory."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrator import Input

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def read_tokens(corpus: Path, split: str) -> NDArray[np.integer]:
    """A split's ids after one start token, mapped into memory. A split that the corpus lacks has only that token."""
    import numpy as np

    path = corpus / "splits" / f"{split}.tokens"
    dtype = json.loads((corpus / "splits" / "format.json").read_bytes())["dtype"]
    return np.memmap(path, dtype, "r") if path.exists() else np.zeros(1, dtype)


def vocabulary_size(corpus: Input) -> int:
    """Of a step that runs `lm.corpus`."""
    return int(corpus.table("summary")["vocabulary"][0].as_py())


class Windows:
    """A split of `lm.corpus` as examples of `length` + 1 tokens: the inputs, and one later their targets."""

    def __init__(self, corpus: Input, split: str, length: int) -> None:
        self._tokens, self._length = read_tokens(corpus.folder, split), length

    def __len__(self) -> int:
        return (len(self._tokens) - 1) // self._length

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        start = range(len(self))[index] * self._length
        return self._tokens[start : start + self._length + 1].astype("int64")


NO_TARGET = -1


class Examples:
    """A split as a language model trains on it: the windows of a text, or the examples that `recall.corpus` made."""

    def __init__(self, corpus: Path, split: str, length: int) -> None:
        import numpy as np

        self._made = np.load(path, "r") if (path := examples_file(corpus, split)).exists() else None
        """(examples, 2, longest): inputs and targets."""
        if self._made is None:  # The text's last window may be short.
            self._text, self._length = read_tokens(corpus, split), length
            self.targets = np.minimum(length, len(self._text) - 1 - np.arange(0, len(self._text) - 1, length))
        else:
            self.targets = (self._made[:, 1] != NO_TARGET).sum(1)

    def take(self, rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Inputs, and the token to predict at each, both (rows, length)."""
        import numpy as np

        if self._made is not None:
            both = self._made[rows].astype(np.int64)
            end = (both[:, 1] != NO_TARGET).any(0).nonzero()[0][-1] + 1
            return both[:, 0, :end], both[:, 1, :end]
        positions = rows[:, None] * self._length + np.arange(self._length + 1)
        tokens = self._text[positions.clip(max=len(self._text) - 1)].astype(np.int64)
        return tokens[:, :-1], np.where(positions < len(self._text), tokens, NO_TARGET)[:, 1:]


def examples_file(corpus: Path, split: str) -> Path:
    return corpus / "splits" / f"{split}.examples.npy"
