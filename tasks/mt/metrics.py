"""Scores translations against references, and tests the difference between two systems."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from orchestrator import InputError, JobError

Metric = Literal["bleu", "chrf", "bleu_subword", "meteor"]
LABELS = {"bleu": "BLEU", "chrf": "chrF", "bleu_subword": "BLEU over subwords", "meteor": "METEOR"}
RESAMPLES = 1000

Statistics = NDArray[np.float64]
"""(sentences, counts). A corpus's score follows from the sum over its sentences."""


def has_wordnet() -> bool:
    from nltk.corpus import wordnet

    try:
        wordnet.ensure_loaded()
    except LookupError:
        return False
    return True


def require_wordnet() -> None:
    if not has_wordnet():
        raise InputError(
            "METEOR needs WordNet; run `orchestrator fetch` on this plan, or set NLTK_DATA to a folder that has it.",
            field="metrics",
        )


def fetch_wordnet() -> None:
    import nltk

    if not has_wordnet() and not nltk.download("wordnet", quiet=True):
        raise JobError(
            "cannot download WordNet; get NLTK's wordnet.zip another way, put it in DIR/corpora and set NLTK_DATA=DIR."
        )


class Scorer:
    """One metric. For `bleu_subword`, sentences are token ids with spaces between them."""

    def __init__(self, metric: str) -> None:
        from sacrebleu.metrics.bleu import BLEU
        from sacrebleu.metrics.chrf import CHRF

        # `force` only silences a warning that the text looks tokenised, which TED's is.
        by_name = {
            "bleu": BLEU(force=True),
            "chrf": CHRF(),
            "bleu_subword": BLEU(tokenize="none", smooth_method="none"),
        }
        self._metric = metric
        self._sacre: Any = by_name.get(metric)

    def statistics(self, hypotheses: Sequence[str], references: Sequence[str]) -> Statistics:
        if self._sacre:
            return np.array(self._sacre._extract_corpus_statistics(hypotheses, [references]), dtype=np.float64)
        from nltk.translate.meteor_score import single_meteor_score

        require_wordnet()
        return np.array(
            [
                [single_meteor_score(reference.split(), hypothesis.split()), 1]
                for hypothesis, reference in zip(hypotheses, references, strict=True)
            ]
        )

    def score(self, sums: NDArray[np.float64]) -> float:
        if self._sacre:
            return float(self._sacre._compute_score_from_stats(sums.astype(int).tolist()).score)
        return float(100 * sums[0] / sums[1])

    def signature(self) -> str:
        if self._sacre is None:
            import nltk

            return f"mean of sentences|tok:whitespace|wordnet:yes|nltk:{nltk.__version__}"
        self._sacre.num_refs = 1
        return f"{self._sacre.get_signature()}" + "|subword ids, start token counted" * (self._metric == "bleu_subword")


def paired_bootstrap(scorer: Scorer, pairs: Sequence[tuple[Statistics, Statistics, str]]) -> dict[str, float]:
    """A system less its baseline, averaged over replicates: their statistics, and a hash of the sentences.

    Replicates on the same sentences share their resamples. The interval and the two-sided p-value speak of the choice
    of sentences, not of the choice of seeds.
    """
    differences = []
    for system, baseline, sentences in pairs:
        generator, count = np.random.default_rng(list(sentences.encode())), len(system)
        weights = np.concatenate(
            [np.ones((1, count)), generator.multinomial(count, np.full(count, 1 / count), RESAMPLES)]
        )
        differences.append(
            [
                scorer.score(one) - scorer.score(other)
                for one, other in zip(weights @ system, weights @ baseline, strict=True)
            ]
        )
    observed, *resampled = np.mean(differences, axis=0)
    low, high = np.percentile(resampled, [2.5, 97.5])
    beyond = np.sum(np.abs(np.array(resampled) - np.mean(resampled)) >= abs(observed))
    return {
        "difference": float(observed),
        "low": float(low),
        "high": float(high),
        "p_value": float(beyond + 1) / (RESAMPLES + 1),
    }
