"""Scores the same vignettes in each precision, for its speed and for its error beside float32."""

from functools import partial

import numpy as np

from benchmarks.harness import options, race, set_up
from orchestrator import as_table
from tasks.loading.hub import find_model, folder_of
from tasks.loading.language_model import LanguageModel
from tasks.vignettes.build import Build
from tasks.vignettes.score import score_rows


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--model", default="EleutherAI/pythia-70m")
    parser.add_argument("--sets", type=int, default=1, help="noun sets, 30 texts each")
    arguments = parser.parse_args()
    device, folder = set_up(arguments, training=False), folder_of(find_model(arguments.model, None))
    vignettes, tables = as_table(Build(sets=arguments.sets).vignettes()), {}

    def score(precision: str, model: LanguageModel) -> None:
        tables[precision] = score_rows(model, vignettes, list(range(len(vignettes))))

    models = {
        name: LanguageModel(folder, name, [str(device)], None, None) for name in ("float32", "bfloat16", "float16")
    }
    times = race({name: partial(score, name, model) for name, model in models.items()}, arguments.rounds)
    conditions = np.array(vignettes["condition"].to_pylist())
    for name, found in tables.items():
        error = abs(found["words"]["surprisal"].to_numpy() - tables["float32"]["words"]["surprisal"].to_numpy())
        percent = found["items"]["repeat_surprisal"].to_numpy()
        medians = " / ".join(f"{np.median(percent[conditions == each]):.1f}" for each in ("repeat", "permute", "novel"))
        print(
            f"{name}: {times['float32'] / times[name]:.2f} times as fast; a noun is off by {error.mean():.3f} bits, "
            f"and at most by {error.max():.2f}; repeat surprisal {medians}"
        )


if __name__ == "__main__":
    main()
