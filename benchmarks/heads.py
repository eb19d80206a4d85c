"""Zeroes each of GPT-2's 144 heads in turn, beside a loop with a hook in plain `transformers` on the same vignettes."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from benchmarks.harness import options, own_process, race, set_up
from orchestrator import run_task
from tasks.heads.ablate import Ablate
from tasks.loading.hub import find_model, folder_of
from tasks.loading.language_model import LanguageModel
from tasks.vignettes.build import Build

_plain: list[Any] = []


def _load(folder: Path, device: str, threads: int) -> None:
    torch.set_num_threads(threads)
    _plain.append(AutoModelForCausalLM.from_pretrained(folder).to(torch.device(device)))


@torch.inference_mode()
def hook_loop(texts: list[list[int]], lists: list[list[list[range]]]) -> list[float]:
    """Each head's and vignette's repeat surprisal, in one padded batch for each head."""
    model, longest, found = _plain[0], max(map(len, texts)), []
    tokens = torch.tensor([text + [0] * (longest - len(text)) for text in texts], device=model.device)

    def zero(head: int, _: Any, inputs: tuple[torch.Tensor, ...]) -> None:
        inputs[0][..., 64 * head : 64 * (head + 1)] = 0

    for block, head in ((block, head) for block in model.transformer.h for head in range(12)):
        with block.attn.c_proj.register_forward_pre_hook(partial(zero, head)):
            logits = model(tokens[:, :-1], use_cache=False).logits
        nats = logits.logsumexp(-1) - logits.gather(2, tokens[:, 1:, None])[..., 0]
        for row, both in zip(nats.tolist(), lists, strict=True):
            first, second = (sum(row[at - 1] for span in spans for at in span) / len(spans) for spans in both)
            found.append(100 * second / first)
    return found


def main() -> None:
    parser = options(__doc__)
    parser.add_argument("--sets", type=int, default=3, help="noun sets, three vignettes each")
    arguments = parser.parse_args()
    device, folder = set_up(arguments, training=False), folder_of(find_model("openai-community/gpt2", None))
    model, process, values = LanguageModel(folder, "float32", [str(device)], None, None), own_process(), {}
    process.submit(_load, folder, str(device), arguments.threads).result()
    with tempfile.TemporaryDirectory() as temporary:
        vignettes = run_task(Build(sets=arguments.sets, rotations=1), Path(temporary))
        task = Ablate.model_validate({"model": folder, "vignettes": vignettes, "replace": "zero"})
        rows = task.rows()
        texts = [text for _, text in task.texts(rows, model.vocabulary)]
        lists = [[text.spans[1:10], text.spans[11:20]] for text in texts]

        def ours() -> None:
            table = task.sweep(model, rows, torch.zeros(12, 768)).sort_by(
                [("layer", "ascending"), ("head", "ascending")]
            )
            values["ours"] = table["repeat_surprisal"].to_pylist()

        def theirs() -> None:
            values["loop"] = process.submit(hook_loop, [text.tokens for text in texts], lists).result()

        times = race({"ours": ours, "loop": theirs}, arguments.rounds)
    difference = max(abs(one - other) for one, other in zip(*values.values(), strict=True))
    print(
        f"{len(rows)} vignettes: ours {times['ours']:.1f} s, the loop {times['loop']:.1f} s; "
        f"ratio {times['loop'] / times['ours']:.2f}; largest difference {difference:.4f} points"
    )


if __name__ == "__main__":
    main()
