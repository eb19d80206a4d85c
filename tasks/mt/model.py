"""A translation model as a folder, and translating text with one."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import groupby
from pathlib import Path
from typing import Self

import numpy as np
import torch

from models.translation import MEM
from models.translation.memory import MemoryRule
from models.translation.network import Translator, TranslatorConfig
from models.translation.search import Output, Search, padded, translate
from models.weights import load_weights
from tasks.mt.subwords import Subwords, encode
from tasks.training.trainee import seed_from

BATCH_TOKENS = {"cpu": 4096, "cuda": 65536}


@dataclass(frozen=True)
class TranslationModel:
    network: Translator
    rule: MemoryRule
    subwords: Subwords

    @classmethod
    def load(cls, folders: Sequence[Path], device: str, precision: str) -> Self:
        """With the mean of these snapshots' weights."""
        config = json.loads((folders[0] / "config.json").read_bytes())
        network = Translator(TranslatorConfig(**config["network"])).to(getattr(torch, precision))
        load_weights(network, *folders)
        return cls(network.to(device).eval(), MemoryRule(**config["memory"]), Subwords.load(folders[0]))

    def describe(self, folder: Path) -> None:
        """Write all but the weights."""
        config = {"network": asdict(self.network.config), "memory": asdict(self.rule)}
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        self.subwords.save(folder)

    def decode(
        self, sources: Sequence[list[int]], seed: int, beam: int, length_penalty: float, ablation: str | None
    ) -> list[Output]:
        """Translate, with the memory hidden, swapped or off if there is an ablation."""
        search = Search(beam, length_penalty, hide_memory=ablation == "hidden")
        outputs = (replace(self, rule=MemoryRule()) if ablation == "off" else self).translate(sources, seed, search)
        if ablation != "swapped":
            return outputs
        # Each takes the memory of the next different sentence that has one, which is of about the same length.
        memories = []
        for index, source in enumerate(sources):
            others = (other % len(sources) for other in range(index + 1, index + len(sources)))
            found = (outputs[other].memory for other in others if sources[other] != source)
            memories.append(next(filter(None, found), [MEM]))
        return self.translate(sources, seed, search, memories)

    def translate(
        self, sources: Sequence[list[int]], seed: int, search: Search, memories: Sequence[Sequence[int]] | None = None
    ) -> list[Output]:
        """In batches of similar length. A sentence's random draws follow from the seed and its own tokens."""
        device, outputs = self.network.device, dict[int, Output]()
        waiting = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        budget = BATCH_TOKENS[self.network.device.type]
        while waiting:
            batch = waiting[: max(1, budget // search.beam // len(sources[waiting[0]]))]
            seeds = np.array([seed_from(seed, sources[index]) for index in batch], dtype=np.uint64)
            given = None if memories is None else [memories[index] for index in batch]
            try:
                found = translate(
                    self.network, self.rule, padded([sources[index] for index in batch], device), seeds, search, given
                )
            except torch.OutOfMemoryError:
                if len(batch) == 1:
                    raise
                budget //= 2
                continue
            outputs.update(zip(batch, found, strict=True))
            waiting = waiting[len(batch) :]
        return [outputs[index] for index in range(len(sources))]

    def predict(self, texts: Iterable[str]) -> list[str]:
        """For MLflow: greedy translations."""
        return list(map(self.hypothesis, self.translate(encode(self.subwords.source, list(texts)), 0, Search())))

    def get_raw_model(self) -> Translator:
        """For MLflow."""
        return self.network

    def hypothesis(self, output: Output) -> str:
        return " ".join(self.subwords.spell(output.target).split())

    def _memory_word(self, token: int) -> str:
        return "<mem>" if token == MEM else self.subwords.spell([token]).strip()

    def memory(self, output: Output) -> list[str]:
        return [self._memory_word(token) for token in output.memory]

    def annotated(self, output: Output) -> str:
        """The hypothesis with each memory token in brackets, where it was written."""
        text = ""
        for in_memory, run in groupby(zip(output.flags, output.tokens, strict=True), key=lambda pair: pair[0]):
            tokens = [token for _, token in run]
            if in_memory:
                text += " " + "".join(f"[{self._memory_word(token)}]" for token in tokens)
            else:
                text += self.subwords.spell(tokens)
        return " ".join(text.split())


def _load_pyfunc(pointer: str) -> TranslationModel:
    """`mlflow.pyfunc.load_model` calls this with the file that says where a run's weights are."""
    return TranslationModel.load([Path(json.loads(Path(pointer).read_bytes()))], "cpu", "float32")
