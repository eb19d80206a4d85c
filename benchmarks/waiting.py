"""Times whole commands on small jobs, with Ray's and MLflow's start, beside plain scripts on the same cores."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.scheduling import measure
from tasks.analysis.vignette import write_out
from tasks.loading.hub import find_model, folder_of
from tasks.vignettes.build import Build

TRAINING = {"model": {"layers": 2, "heads": 2, "width": 64, "context": 64}, "max_steps": 150, "epochs": 100}
LOOP = f"""
from pathlib import Path
from models.cpu import tune_process
from orchestrator import run_task
from tasks.lm.corpus import Corpus
from tasks.lm.train import Train

tune_process(training=True)
corpus = run_task(Corpus(source="generated"), Path("loop"))
for seed in range(%d):
    run_task(Train(corpus=corpus, seed=seed, **{TRAINING}), Path("loop"))
"""
ONE_PASS = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

model, tokenizer = AutoModelForCausalLM.from_pretrained({0!r}), AutoTokenizer.from_pretrained({0!r})
with torch.inference_mode():
    model(**tokenizer({1!r}, return_tensors="pt")).logits.log_softmax(-1)
"""


def trainings(folder: Path, count: int) -> tuple[float, float]:
    train = {"task": "lm.train", "params": {"corpus": "$corpus", "seed": "$seed", **TRAINING}, "resources": {"cpus": 1}}
    steps = {"corpus": {"task": "lm.corpus", "params": {"source": "generated"}}, "train": train}
    (folder / "plan.yaml").write_text(json.dumps({"matrix": {"seed": list(range(count))}, "steps": steps}))
    return measure(str(folder), "-m", "orchestrator", "run", "plan.yaml")[0], measure(str(folder), "-c", LOOP % count)[
        0
    ]


def first_score(folder: Path) -> tuple[float, float]:
    """Until GPT-2 has scored one vignette."""
    model, stimuli = str(folder_of(find_model("openai-community/gpt2", None))), {"sets": 2, "rotations": 1}
    where = {"noun_set": 0, "condition": "repeat"}
    score = {
        "task": "vignettes.score",
        "params": {"model": "openai-community/gpt2", "vignettes": "$stimuli", "where": where},
    }
    steps = {"stimuli": {"task": "vignettes.build", "params": stimuli}, "score": score}
    (folder / "plan.yaml").write_text(json.dumps({"steps": steps}))
    began, command = time.perf_counter(), [sys.executable, "-m", "orchestrator", "run", "plan.yaml"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        while not any("Saved shard" in log.read_text() for log in folder.glob("workspace/jobs/*/*/log.txt")):
            if process.poll() is not None:
                raise SystemExit("The plan ended without a shard.")
            time.sleep(0.05)
        ours = time.perf_counter() - began
    text = write_out(Build.model_validate(stimuli).vignettes()[0]).text
    return ours, measure(str(folder), "-c", ONE_PASS.format(model, text))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["trainings", "first-score"])
    parser.add_argument("--trainings", type=int, default=24)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours, plain = trainings(folder, arguments.trainings) if arguments.case == "trainings" else first_score(folder)
    print(f"ours {ours:.1f} s, the script {plain:.1f} s; {ours / plain:.2f} times as long")


if __name__ == "__main__":
    main()
