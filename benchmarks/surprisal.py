"""Scores minimal pairs and unrelated sentences beside minicons and lm-eval, each at its best batch size.

All use the same model, threads and float32, each in a process of its own, taking turns. Loading is not timed.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import options, own_process, race, seconds, set_up
from tasks.loading.hub import find_model, folder_of
from tasks.loading.language_model import LanguageModel
from tasks.surprisal.pairs import Pairs
from tasks.surprisal.score import Score


@cache
def _rival(name: str, folder: str, device: str, threads: int) -> Any:
    from lm_eval.models.huggingface import HFLM
    from minicons.scorer import IncrementalLMScorer, MaskedLMScorer

    torch.set_num_threads(threads)
    if name == "lm-eval":
        return HFLM(folder, device=device, dtype="float32")
    scorer = (MaskedLMScorer if name == "minicons, masked" else IncrementalLMScorer)(folder, device)
    scorer.tokenizer.batch_encode_plus = scorer.tokenizer.__call__  # Its name before version 5 of `transformers`.
    return scorer


def with_rival(setting: tuple[str, str, str, int], texts: Sequence[str], batch: int) -> list[float]:
    """Each text's bits. They go by length, which spares the rival most of the padding."""
    from lm_eval.api.instance import Instance

    rival, nats = _rival(*setting), dict[str, float]()
    if setting[0] == "lm-eval":
        rival.batch_size_per_gpu = batch
        found = rival.loglikelihood([Instance("loglikelihood", {}, ("", text), 0) for text in texts], disable_tqdm=True)
        return [-value / math.log(2) for value, _ in found]
    ordered = sorted(texts, key=lambda text: len(rival.tokenizer.tokenize(text)))
    how = {"PLL_metric": "within_word_l2r"} if "masked" in setting[0] else {"bos_token": True}
    for part in (ordered[start : start + batch] for start in range(0, len(ordered), batch)):
        nats.update(zip(part, rival.sequence_score(part, reduction=lambda each: each.sum().item(), **how), strict=True))
    return [-nats[text] / math.log(2) for text in texts]


def our_pairs(task: Pairs, model: LanguageModel) -> list[Any]:
    tables = [task.measure(model, part)["pairs"] for part in task.parts()]
    return [bits for side in ("good", "bad") for table in tables for bits in table[f"{side}_surprisal"].to_pylist()]


def our_texts(task: Score, model: LanguageModel) -> list[Any]:
    """With the correction and the entropy, which the rivals do not compute."""
    return [bits for part in task.parts() for bits in task.measure(model, part)["texts"]["surprisal"].to_pylist()]


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("pairs", type=Path, help="a folder of BLiMP's files")
    parser.add_argument("sentences", type=Path, help="a file with a sentence on each line")
    arguments = parser.parse_args()
    device, process = set_up(arguments, training=False), own_process()
    gpt2, bert = (
        folder_of(find_model(name, None)) for name in ("openai-community/gpt2", "google-bert/bert-base-cased")
    )
    workloads: dict[str, Any] = {
        "pairs": Pairs.model_validate({"model": gpt2, "pairs": arguments.pairs, "max_pairs": 200}),
        "sentences": Score.model_validate({"model": gpt2, "texts": arguments.sentences}),
        "pairs under BERT": Pairs.model_validate({"model": bert, "pairs": arguments.pairs, "max_pairs": 20}),
    }

    def theirs(name: str, folder: Path, texts: Sequence[str], batch: int) -> list[float]:
        return process.submit(with_rival, (name, str(folder), str(device), arguments.threads), texts, batch).result()

    for label, task in workloads.items():
        model = LanguageModel(folder := task.model.path, "float32", [str(device)], None, None)
        if isinstance(task, Pairs):
            ours, texts = partial(our_pairs, task, model), [pair[side] for side in (0, 1) for pair in task.read()[0]]
        else:
            ours, texts = partial(our_texts, task, model), [" ".join(text.units) for text in task.read().texts]
        tried, sample = {}, texts[: 32 if folder == bert else 128]
        for name in ["minicons, masked"] if folder == bert else ["minicons", "lm-eval"]:
            theirs(name, folder, sample[:2], 2)
            for batch in (2, 8, 32) if folder == bert else (16, 32, 64):
                tried[name, batch] = seconds(partial(theirs, name, folder, sample, batch))
        name, batch = min(tried, key=tried.__getitem__)
        difference = max(abs(a - b) for a, b in zip(ours(), theirs(name, folder, sample, batch), strict=False))
        times = race({"ours": ours, name: partial(theirs, name, folder, texts, batch)}, arguments.rounds)
        print(
            f"{label}: {len(texts)} texts; ours {len(texts) / times['ours']:.1f}/s; "
            f"{name} {len(texts) / times[name]:.1f}/s at batch {batch}; "
            f"ratio {times[name] / times['ours']:.2f}; largest difference {difference:.4f} bits"
        )
    process.shutdown()


if __name__ == "__main__":
    main()
