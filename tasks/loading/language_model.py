"""A loaded language model, of any kind that can be scored, with its tokenizer."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from models.ablation import CannotAblate
from models.awd_lstm import AwdLstm, LstmConfig
from models.placement import place
from models.scoring.prefix_tree import Query
from models.scoring.scorers import LstmScorer, ModuleScorer, Scorer, is_causal
from models.weights import load_weights
from orchestrator import InputError, JobError
from tasks.data.tokenizers import Span, TokenizedText, Vocabulary


class LanguageModel:
    network: Any
    """The `nn.Module`, in `eval` mode on the job's device."""
    vocabulary: Vocabulary
    """Its `tokenizer` is a `tokenizers.Tokenizer`."""

    def __init__(
        self,
        folder: Path,
        precision: str,
        devices: Sequence[str],
        random_seed: int | None,
        build: Callable[[], nn.Module] | None,
    ) -> None:
        """With a seed, its architecture with fresh weights. `build` makes the network of a training of one's own."""
        self.vocabulary, dtype = Vocabulary.of(folder), getattr(torch, precision)
        try:
            network, self._new_scorer = _load(folder, dtype, random_seed, build, self.vocabulary.mask)
        except (OSError, ValueError, UnpicklingError, SafetensorError) as error:
            raise InputError(f"cannot load {folder} as a language model: {str(error).splitlines()[0]}") from None
        self.network = place(network.eval(), devices if hasattr(network, "base_model") else devices[:1])
        self._ablation = ""
        self._scorers: dict[str, Scorer] = {}
        """By ablation, since a scorer's check of its fast path holds only for the model as it then was."""
        plain = ModuleScorer(network, **{"use_cache": False} if hasattr(network, "base_model") else {})
        is_known = self.vocabulary.mask is not None or isinstance(network, AwdLstm)
        if not (is_known or is_causal(lambda tokens: plain.logits(tokens).to(dtype))):
            raise InputError(f"the model in {folder} sees the tokens that it predicts; use a causal language model.")

    @property
    def scorer(self) -> Scorer:
        if self._ablation not in self._scorers:
            self._scorers[self._ablation] = self._new_scorer(self.network)
        return self._scorers[self._ablation]

    @cached_property
    def boundaries(self) -> Tensor:
        """(vocabulary, 2): the tokens that end a word, by a space or as the text's end; and those without a space."""
        vocabulary, marks = self.vocabulary, torch.zeros(self.vocabulary.size, 2)
        marks[list(vocabulary.spaced), 0] = 1
        marks[:, 1] = 1 - marks[:, 0]
        marks[vocabulary.start if vocabulary.end is None else vocabulary.end, 0] = 1
        return marks

    @contextmanager
    def ablated(self, name: str, ablation: AbstractContextManager[None]) -> Iterator[None]:
        with ExitStack() as applied:
            try:
                applied.enter_context(ablation)
            except CannotAblate as error:
                raise InputError(f"cannot apply the ablation to this model: {error}.") from None
            applied.callback(setattr, self, "_ablation", self._ablation)
            self._ablation = name
            yield

    def surprisal(self, texts: Sequence[str], spans: Sequence[Sequence[Span]]) -> list[list[float | None]]:
        """In bits, for each (start, end) of each text. None for a span that holds a word outside the vocabulary."""
        for text, places in zip(texts, spans, strict=True):
            if bad := next((span for span in places if not 0 <= span[0] < span[1] <= len(text)), None):
                raise InputError(f"the span {bad} is empty or outside its text, '{text[:40]}'; correct it.")
        return self.surprisal_of_tokens(self.vocabulary.tokenize(texts, spans))

    def memories(self, queries: Sequence[Query]) -> list[list[str]] | None:
        """For a model with a memory of tokens: what that held as each wanted token was predicted."""
        scorer: Any = self.scorer
        if not (rule := getattr(scorer, "rule", None)) or rule.content != "tokens" or not rule.size:
            return None
        spell = self.vocabulary.tokenizer.decode
        return [
            [" ".join(spell([each], False).strip() for each in held) for held in text]
            for text in scorer.memories(queries)
        ]

    def predict(self, texts: Iterable[str]) -> list[float | None]:
        """For MLflow: each whole text's surprisal."""
        texts = list(texts)
        return [bits for (bits,) in self.surprisal(texts, [[(0, len(text))] for text in texts])]

    def get_raw_model(self) -> Any:
        """For MLflow."""
        return self.network

    def surprisal_of_tokens(self, texts: Sequence[TokenizedText]) -> list[list[float | None]]:
        queries = [Query(text.tokens, sorted({at for span in text.spans for at in span})) for text in texts]
        asked, most = [query for query in queries if query.wanted], self.vocabulary.context
        if long := next((query for query in asked if most and query.wanted[-1] > most), None):
            raise InputError(f"a text has {len(long.tokens)} tokens, and the model's context is {most}; shorten it.")
        scored, results = iter(self.scorer.surprisal(asked)), []
        for text, query in zip(texts, queries, strict=True):
            bits = dict(zip(query.wanted, next(scored).tolist() if query.wanted else [], strict=True))
            if not math.isfinite(sum(bits.values())):
                raise JobError(
                    "the model gives a surprisal that is not a number; use `precision: float32`, or check its weights."
                )
            results.append(
                [sum(bits[at] for at in span) if self.vocabulary.knows(text, span) else None for span in text.spans]
            )
        return results


def _load(
    folder: Path, dtype: torch.dtype, random_seed: int | None, build: Callable[[], nn.Module] | None, mask: int | None
) -> tuple[nn.Module, Callable[[Any], Scorer]]:
    config = {} if build else json.loads((folder / "config.json").read_bytes())
    if not build and config.pop("model_type", None) != "awd-lstm":
        from models import pretrained
        from models.scoring import masked, transformer
        from models.scoring.segments import SegmentScorer
        from models.segment_memory import rule_of

        model = pretrained.load_pretrained(folder, dtype, random_seed=random_seed, masked=mask is not None)
        if rule := rule_of(model):
            return model, partial(SegmentScorer, rule=rule)
        return model, transformer.TransformerScorer if mask is None else partial(masked.MaskedScorer, mask=mask)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(random_seed or 0)
        network = (build() if build else AwdLstm(LstmConfig(**config))).to(dtype)
    if random_seed is None:
        load_weights(network, folder)
    return network, ModuleScorer if build else LstmScorer


def _load_pyfunc(pointer: str) -> LanguageModel:
    """`mlflow.pyfunc.load_model` calls this with the file that says where a run's weights are."""
    return LanguageModel(Path(json.loads(Path(pointer).read_bytes())), "float32", ["cpu"], None, None)
