"""Times whole commands on small jobs, with Ray's and MLflow's start, beside plain scripts on the same cores."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.scheduling import measure
from tasks.analysis.vignette import write_out
from tasks.loading.hub import find_model, folder_of
from tasks.vignettes.build import Build
from tasks.vignettes.load import Load

GPT2 = "openai-community/gpt2"
RUN = ("-m", "orchestrator", "run", "plan.yaml")
TRAINING = {"model": {"layers": 2, "heads": 2, "width": 64, "context": 64}, "max_steps": 150, "epochs": 100}
ONE_TRAINING = f"""
from pathlib import Path
from orchestrator import run_task
from tasks.lm.corpus import Corpus
from tasks.lm.train import Train

folder = Path("plain").resolve()
corpus = run_task(Corpus(source="generated"), folder)

def train(seed):
    from models.cpu import tune_process

    tune_process(training=True)
    run_task(Train(corpus=corpus, seed=seed, **{TRAINING}), folder)
"""
LOOP = """
for seed in range(%d):
    train(seed)
"""
TUNE = """
from orchestrator.cluster.session import embedded

def trial(config):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer
    from orchestrator.cluster.rendezvous import Rendezvous

    TorchTrainer(
        lambda: train(config["seed"]),
        torch_config=Rendezvous(file=str(folder / "rendezvous")),  # Or it would listen on every interface.
        scaling_config=ScalingConfig(num_workers=1),
        run_config=RunConfig(name=f"seed-{config['seed']}", storage_path=str(folder)),
    ).fit()

with embedded():
    import ray
    from ray import tune

    results = tune.Tuner(
        tune.with_resources(trial, {"cpu": 0, "memory": 1 << 20}),
        param_space={"seed": tune.grid_search(list(range(%d)))},
        tune_config=tune.TuneConfig(reuse_actors=True, max_concurrent_trials=int(ray.cluster_resources()["CPU"])),
        run_config=tune.RunConfig(storage_path=str(folder), verbose=0),
    ).fit()
    assert not results.errors
"""
ONE_PASS = """
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

model, tokenizer = AutoModelForCausalLM.from_pretrained({0!r}), AutoTokenizer.from_pretrained({0!r})
with torch.inference_mode():
    model(**tokenizer({1!r}, return_tensors="pt")).logits.log_softmax(-1)
"""
MINICONS = """
import json, sys
from minicons.scorer import IncrementalLMScorer

scorer, batch = IncrementalLMScorer(sys.argv[1], "cpu"), int(sys.argv[2])
texts = sorted(json.load(open("texts.json")), key=len)
for start in range(0, len(texts), batch):
    print(scorer.token_score(texts[start : start + batch], surprisal=True, base_two=True, bos_token=True))
"""

Contenders = dict[str, Callable[[str], float]]
"""Each works in a new folder, and returns its seconds."""


def script(*arguments: str) -> Callable[[str], float]:
    return lambda folder: measure(folder, *arguments)[0]


def write_plan(folder: str, plan: dict[str, Any]) -> None:
    Path(folder, "plan.yaml").write_text(json.dumps(plan), encoding="utf-8")


def whole(plan: dict[str, Any]) -> Callable[[str], float]:
    def run(folder: str) -> float:
        write_plan(folder, plan)
        return measure(folder, *RUN)[0]

    return run


def trainings(count: int) -> Contenders:
    train = {"task": "lm.train", "params": {"corpus": "$corpus", "seed": "$seed", **TRAINING}, "resources": {"cpus": 1}}
    steps = {"corpus": {"task": "lm.corpus", "params": {"source": "generated"}}, "train": train}
    return {
        "ours": whole({"matrix": {"seed": list(range(count))}, "steps": steps}),
        "a loop": script("-c", ONE_TRAINING + LOOP % count),
        "Ray Tune with Ray Train": script("-c", ONE_TRAINING + TUNE % count),
    }


def first_score(model: str) -> Contenders:
    """Until GPT-2 has scored one vignette."""
    stimuli, where = {"sets": 2, "rotations": 1}, {"noun_set": 0, "condition": "repeat"}
    score = {"task": "vignettes.score", "params": {"model": GPT2, "vignettes": "$stimuli", "where": where}}

    def ours(folder: str) -> float:
        write_plan(folder, {"steps": {"stimuli": {"task": "vignettes.build", "params": stimuli}, "score": score}})
        began, logs = time.perf_counter(), Path(folder, "workspace", "jobs")
        with subprocess.Popen([sys.executable, *RUN], cwd=folder, stdout=subprocess.DEVNULL) as process:
            while not any("Saved shard" in log.read_text() for log in logs.glob("*/*/log.txt")):
                if process.poll() is not None:
                    raise SystemExit("The plan ended without a shard.")
                time.sleep(0.05)
            return time.perf_counter() - began

    text = write_out(Build.model_validate(stimuli).vignettes()[0]).text
    return {"ours": ours, "a script": script("-c", ONE_PASS.format(model, text))}


def scoring(model: str, vignettes: Path, batch: int) -> Contenders:
    def minicons(folder: str) -> float:
        texts = [write_out(each).text for each in Load.model_validate({"path": vignettes}).vignettes()]
        Path(folder, "texts.json").write_text(json.dumps(texts), encoding="utf-8")
        return measure(folder, "-c", MINICONS, model, str(batch))[0]

    load = {"task": "vignettes.load", "params": {"path": str(vignettes.resolve())}}
    score = {"task": "vignettes.score", "params": {"model": GPT2, "vignettes": "$stimuli"}}
    return {"ours": whole({"steps": {"stimuli": load, "score": score}}), "a minicons script": minicons}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    cases = parser.add_subparsers(dest="case", required=True)
    cases.add_parser("first-score")
    cases.add_parser("trainings").add_argument("--count", type=int, default=24)
    (scores := cases.add_parser("scoring")).add_argument("vignettes", type=Path, help="a table for vignettes.load")
    scores.add_argument("--batch", type=int, default=8, help="for minicons; benchmarks.scoring prints its best")
    given = parser.parse_args()
    if given.case == "trainings":
        contenders = trainings(given.count)
    else:
        model = str(folder_of(find_model(GPT2, None)))
        contenders = scoring(model, given.vignettes, given.batch) if given.case == "scoring" else first_score(model)
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(given.rounds):
        for name, contender in contenders.items():
            with tempfile.TemporaryDirectory() as folder:
                times[name].append(contender(folder))
    for name, each in times.items():
        print(f"{name}: {median(each):.1f} s, which is {median(each) / median(times['ours']):.2f} times ours")


if __name__ == "__main__":
    main()
