"""The base of a task that trains a network of one's own in the one loop."""

from __future__ import annotations

from abc import abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator import Context, Input, InputError
from tasks.training.settings import Sizes, Training

if TYPE_CHECKING:
    from torch import Tensor, nn


class ModuleTraining(Training):
    """Write `network`, `examples` and `loss` for one device. Resuming, workers, snapshots and metrics come with it.

    Scoring tasks take the step as their `model` if it has a `tokenizer`, and its network maps tokens (batch, length) to
    the next tokens' logits (batch, length, vocabulary).
    """

    @abstractmethod
    def network(self) -> nn.Module:
        """A new network. torch is seeded before this is called."""

    @abstractmethod
    def examples(self, split: str) -> Any:
        """Those of `train` or `valid`, as anything with a length and an index. There need be none to validate on."""

    @abstractmethod
    def loss(self, network: nn.Module, batch: Any) -> Tensor:
        """The mean loss of a batch, which is on the network's device."""

    def collate(self, examples: list[Any]) -> Any:
        """Make a batch of some examples. By default they are stacked, as by a `DataLoader`."""
        from torch.utils.data import default_collate

        return default_collate(examples)

    def tokenizer(self) -> Path | None:
        """The folder with a language model's tokenizer. By default that of a parameter `corpus` from `lm.corpus`."""
        corpus = self._corpus()
        return corpus.folder / "tokenizer" if corpus else None

    def _corpus(self) -> Input | None:
        corpus = getattr(self, "corpus", None)
        return corpus if isinstance(corpus, Input) and corpus.params.__task__.name == "lm.corpus" else None

    def sizes(self) -> Sizes | None:
        return Sizes() if self._corpus() or type(self).tokenizer is not ModuleTraining.tokenizer else None

    def describe(self) -> str:
        return f"your {self.__task__.name}"

    def run(self, context: Context) -> None:
        from tasks.training import loop, trainee

        examples = {split: self.examples(split) for split in ("train", "valid")}
        examples = {split: () if each is None else each for split, each in examples.items()}
        if not len(examples["train"]):
            raise InputError("`examples` gives nothing to train on; use more data, or shorter windows.")
        parts = (examples, self.loss, self.collate, self.tokenizer(), self)
        loop.train(lambda: trainee.ExampleTrainee(self.network(), *parts), self, context)
