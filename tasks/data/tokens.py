"""The files of token ids that `lm.corpus` writes and trainings map into memory."""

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
