"""Scores the same vignettes with our scorer and with minicons at its best batch size.

Both tokenize and score the same texts with the same model, threads and float32, each in a process of its own, taking
turns. Loading is not timed.
"""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from minicons.scorer import IncrementalLMScorer

from benchmarks.harness import matrix_share, options, own_process, race, seconds, set_up
from orchestrator import as_table
from tasks.analysis.rows import Row
from tasks.analysis.vignette import write_out
from tasks.loading.hub import find_model, folder_of
from tasks.loading.language_model import LanguageModel
from tasks.vignettes.build import Build
from tasks.vignettes.score import score_rows

BATCH_SIZES = {"cpu": (1, 2, 4, 8, 16, 32), "cuda": (16, 32, 64, 128, 256)}
PROBED_TEXTS = {"cpu": 32, "cuda": 512}


def ours(model: LanguageModel, vignettes: Sequence[Row]) -> list[float]:
    tables = score_rows(model, as_table(vignettes), list(range(len(vignettes))))
    bits: list[float] = tables["words"]["surprisal"].to_pylist()
    return bits


@cache
def _minicons(folder: str, device: str, threads: int) -> Any:
    torch.set_num_threads(threads)
    return IncrementalLMScorer(folder, device, dtype=torch.float32)


def with_minicons(setting: tuple[str, str, int], texts: Sequence[str], batch: int) -> list[Any]:
    """Log probabilities of all tokens. Texts go by length, which spares minicons most of the padding."""
    minicons = _minicons(*setting)
    order = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    scores: dict[int, Any] = {}
    for start in range(0, len(order), batch):
        chosen = order[start : start + batch]
        prepared = minicons.prepare_text([texts[index] for index in chosen], bos_token=True)
        scores.update(zip(chosen, minicons.compute_stats(prepared, return_tensors=True), strict=True))
    return [scores[index].cpu().numpy() for index in range(len(texts))]


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--sets", type=int, default=4, help="noun sets at 26 tokens, 30 texts each")
    parser.add_argument("--sweep-sets", type=int, default=1, help="noun sets in the sweep, 120 texts each")
    arguments = parser.parse_args()
    device = set_up(arguments, training=False)
    folder = folder_of(find_model(arguments.model, None))
    model = LanguageModel(folder, "float32", [str(device)], None, None)
    process = own_process()

    def theirs(texts: Sequence[str], batch: int) -> list[Any]:
        return process.submit(with_minicons, (str(folder), str(device), arguments.threads), texts, batch).result()

    workloads = {
        "ten nouns at 26 tokens": Build(sets=arguments.sets),
        "lengths 26, 99, 194, 435": Build(sets=arguments.sweep_sets, lengths=[26, 99, 194, 435]),
    }
    for name, build in workloads.items():
        vignettes = build.vignettes()
        texts = [write_out(vignette).text for vignette in vignettes]
        sample = texts[: PROBED_TEXTS[device.type]]
        theirs(sample[:4], 4)
        tried = {batch: seconds(partial(theirs, sample, batch)) for batch in BATCH_SIZES[device.type]}
        best = min(tried, key=tried.__getitem__)

        encoded = model.vocabulary.tokenize(texts[:8], [write_out(vignette).spans[:-1] for vignette in vignettes[:8]])
        expected = [
            -scores[noun.start - 1 : noun.stop - 1].sum().item() / math.log(2)
            for each, scores in zip(encoded, theirs(texts[:8], best), strict=True)
            for noun in each.spans
        ]
        difference = max(abs(one - other) for one, other in zip(ours(model, vignettes), expected, strict=False))
        times = race(
            {"ours": partial(ours, model, vignettes), "minicons": partial(theirs, texts, best)},
            arguments.rounds,
        )
        share = matrix_share(partial(ours, model, vignettes), times["ours"], device)
        print(
            f"{name}: {len(texts)} texts; ours {len(texts) / times['ours']:.1f}/s at {share}; "
            f"minicons {len(texts) / times['minicons']:.1f}/s at batch {best}; "
            f"ratio {times['minicons'] / times['ours']:.2f}; largest difference {difference:.4f} bits"
        )


if __name__ == "__main__":
    main()
