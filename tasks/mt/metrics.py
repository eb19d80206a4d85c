"""Scores translations against references, by counts that add up over sentences."""

import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from orchestrator import InputError, JobError

Metric = Literal["bleu", "chrf", "bleu_subword", "meteor"]
LABELS = {"bleu": "BLEU", "chrf": "chrF", "bleu_subword": "BLEU over subwords", "meteor": "METEOR"}
Tokenization = Literal["auto", "13a", "intl", "zh", "char", "none", "ja-mecab", "ko-mecab"]
_UNSPACED = ("HIRAGANA", "KATAKANA", "THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN")

Statistics = NDArray[np.float64]
"""(sentences, counts). A corpus's score follows from the sum over its sentences."""


def _wordnet_problem() -> str | None:
    """NLTK's own reason, such as a folder that others can write to, less its general advice."""
    from nltk.corpus import wordnet

    try:
        wordnet.ensure_loaded()
    except (LookupError, OSError, ValueError) as error:
        text = " ".join(re.sub(r"\x1b\[\d+m|\*{3,}", "", str(error)).partition("Searched in")[0].split())
        return re.sub(r"^Resource .* Attempted to load \S+", "", text).strip() or "not found"
    return None


def require_wordnet() -> None:
    if problem := _wordnet_problem():
        raise InputError(
            f"METEOR needs WordNet (NLTK: {problem}); "
            "run `orchestrator fetch` on this plan, or set NLTK_DATA to a folder that has it."
        )


def fetch_wordnet() -> None:
    import nltk

    try:
        if _wordnet_problem():
            nltk.download("wordnet", quiet=True, raise_on_error=True, print_error_to=io.StringIO())
    except (OSError, ValueError) as error:
        raise JobError(
            f"cannot download WordNet (NLTK: {' '.join(str(error).split())}); "
            "get NLTK's wordnet.zip another way, put it in DIR/corpora and set NLTK_DATA=DIR."
        ) from None
    require_wordnet()


def _scripts(texts: Iterable[str]) -> dict[str, float]:
    """Each script's share of the letters, by the first word of their names in Unicode."""
    scripts: Counter[str] = Counter()
    for letter, count in Counter("".join(texts)).items():
        scripts[unicodedata.name(letter, "").partition(" ")[0]] += count * letter.isalpha()
    return {script: count / max(scripts.total(), 1) for script, count in scripts.items()}


def tokenization_for(references: Iterable[str]) -> str:
    """As sacreBLEU chooses by language, but with char for Japanese and 13a for Korean, since MeCab is not installed."""
    shares = _scripts(references)
    unspaced = sum(shares.get(script, 0) for script in _UNSPACED)
    if unspaced + shares.get("CJK", 0) < 0.3:
        return "13a"
    return "char" if unspaced > 0.05 else "zh"


def require_latin(references: Iterable[str]) -> None:
    shares = _scripts(references)
    if any(shares.values()) and (script := max(shares, key=shares.__getitem__)) != "LATIN":
        raise InputError(
            f"METEOR matches English stems and synonyms, and the references are in the {script} script; use chrf.",
            field="metrics",
        )


class CorpusMetric:
    """One metric. For `bleu_subword`, sentences are token ids with spaces between them."""

    def __init__(self, metric: str, tokenize: str = "13a") -> None:
        from sacrebleu.metrics.bleu import BLEU
        from sacrebleu.metrics.chrf import CHRF

        self._metric = metric
        self._sacre: Any = CHRF() if metric == "chrf" else None
        if metric == "bleu_subword":
            self._sacre = BLEU(force=True, tokenize="none", smooth_method="none")
        elif metric == "bleu":
            try:  # `force` only silences a warning that the text looks tokenised, which TED's is.
                self._sacre = BLEU(force=True, tokenize=tokenize)
            except RuntimeError:
                raise InputError(
                    f"{tokenize} needs more packages; install sacrebleu[{tokenize[:2]}].", field="tokenize"
                ) from None

    def statistics(self, hypotheses: Sequence[str], references: Sequence[str]) -> Statistics:
        if self._sacre:
            pairs = zip(hypotheses, references, strict=True)
            return np.array([self._counts(*pair) for pair in pairs], dtype=np.float64)
        from nltk.translate.meteor_score import single_meteor_score

        require_latin(references)
        require_wordnet()
        return np.array(
            [
                [single_meteor_score(reference.split(), hypothesis.split()), 1]
                for hypothesis, reference in zip(hypotheses, references, strict=True)
            ]
        )

    def _counts(self, hypothesis: str, reference: str) -> list[int]:
        if self._metric != "chrf":
            score = self._sacre.corpus_score([hypothesis], [[reference]])
            return [score.sys_len, score.ref_len, *score.counts, *score.totals]
        # sacreBLEU does not give chrF's counts: for each order, the hypothesis's n-grams, the reference's, and both's.
        texts, counts = ["".join(text.split()) for text in (hypothesis, reference)], []
        for order in range(1, self._sacre.char_order + 1):
            ours, theirs = (Counter(text[at : at + order] for at in range(len(text) - order + 1)) for text in texts)
            counts += [ours.total() if theirs else 0, theirs.total(), (ours & theirs).total()]
        return counts

    def score(self, sums: Statistics) -> float:
        if self._metric == "meteor":
            return float(100 * sums[0] / sums[1])
        if self._metric != "chrf":
            length, reference, *counts = sums.astype(int).tolist()
            return float(
                self._sacre.compute_bleu(counts[:4], counts[4:], length, reference, self._sacre.smooth_method).score
            )
        orders = [row for row in sums.reshape(-1, 3).tolist() if row[0] and row[1]]
        precision, recall = (sum(row[2] / row[side] for row in orders) / max(len(orders), 1) for side in (0, 1))
        weight = self._sacre.beta**2
        return float(100 * (1 + weight) * precision * recall / (weight * precision + recall)) if recall else 0.0

    def signature(self) -> str:
        if self._sacre is None:
            import nltk

            return f"mean of sentences|tok:whitespace|wordnet:yes|nltk:{nltk.__version__}"
        self._sacre.corpus_score(["a"], [["a"]])  # It has a signature only once it has seen references.
        return f"{self._sacre.get_signature()}" + "|subword ids, start token counted" * (self._metric == "bleu_subword")
