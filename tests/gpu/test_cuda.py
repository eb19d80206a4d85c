"""Every CUDA path against the CPU's result. These need no Ray, MLflow or hub."""

import os

import numpy as np
import pytest
import torch

from models import placement
from models.scoring.transformer import TransformerScorer
from orchestrator import run_task
from orchestrator.task.gpu import require_gpu
from tasks.heads.ablate import Ablate
from tasks.heads.score import Score as HeadScores
from tasks.lm.perplexity import Perplexity
from tasks.lm.train import Train
from tasks.mt.evaluate import Evaluate
from tasks.recall.corpus import Corpus
from tasks.surprisal.score import Score
from tests.models.architectures import tiny
from tests.models.test_surprisal import branching_queries, plain
from tests.trainings import ARCHITECTURES, KINDS, crashing_at

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True, scope="module")
def gpu():
    if not os.environ.get("REQUIRE_GPU") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    require_gpu()


def losses(result):
    return result.table("history")["valid_loss"].to_pylist()


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama", "bloom"])
def test_scoring(architecture):
    model, queries = tiny(architecture), branching_queries()
    expected = np.concatenate([plain(model, query) for query in queries])
    scorer = TransformerScorer(model.to("cuda", torch.float32))
    np.testing.assert_allclose(np.concatenate(scorer.surprisal(queries)), expected, atol=2e-3)
    assert scorer.takes_trees(60) == (architecture != "bloom")


@pytest.mark.parametrize("kind", [*KINDS, *ARCHITECTURES])
@pytest.mark.parametrize("settings", [{}, {"precision": "bfloat16"}, {"compile": True}], ids=str)
def test_training_and_resuming(trainings, kind, settings, tmp_path):
    task = trainings.task(kind, dropout=0, checkpoint_seconds=1e-9, **settings)
    with crashing_at(4):
        run_task(task, tmp_path, gpu=0)
    assert losses(run_task(task, tmp_path, gpu=0)) == pytest.approx(losses(trainings.run(kind, dropout=0)), rel=0.05)


@pytest.mark.parametrize("kind", ["gpt2", "awd-lstm", "mamba", "vectors", "tokens"])
def test_perplexity(trainings, kind, tmp_path):
    task = Perplexity(model=trainings.run(kind))
    on_gpu, on_cpu = (
        run_task(task, tmp_path / str(gpu), gpu=gpu).table("summary")["perplexity"][0].as_py() for gpu in (0, None)
    )
    assert on_gpu == pytest.approx(on_cpu, rel=1e-3)


@pytest.mark.parametrize("kind", ["gpt2", "awd-lstm", "vectors"])
def test_surprisal_of_words(trainings, kind, tmp_path):
    task = Score(model=trainings.run(kind), texts=trainings.folder / "test")
    on_gpu, on_cpu = (run_task(task, tmp_path / str(gpu), gpu=gpu).table("words") for gpu in (0, None))
    for name in ("surprisal", "corrected_surprisal", "entropy"):
        assert on_gpu[name].to_pylist() == pytest.approx(on_cpu[name].to_pylist(), abs=2e-3)


@pytest.mark.parametrize(("task", "column"), [(HeadScores, "retrieval"), (Ablate, "repeat_surprisal")])
def test_heads(task, column, tmp_path):
    lists = run_task(Corpus(train=64, valid=8, test=8), tmp_path)
    model = run_task(Train(corpus=lists, model={"layers": 2, "heads": 2, "width": 16, "context": 32}), tmp_path)
    on_gpu, on_cpu = (
        run_task(task(model=model, vignettes=lists), tmp_path / str(gpu), gpu=gpu).table("heads") for gpu in (0, None)
    )
    assert on_gpu[column].to_pylist() == pytest.approx(on_cpu[column].to_pylist(), rel=1e-3)


@pytest.mark.parametrize("settings", [{}, {"beam": 3}, {"ablation": "swapped"}, {"ablation": "hidden"}], ids=str)
def test_translation(trainings, settings, tmp_path):
    task = Evaluate.model_validate({"model": trainings.run("translator"), "precision": "float64", **settings})
    on_gpu, on_cpu = (run_task(task, tmp_path / str(gpu), gpu=gpu).table("translations") for gpu in (0, None))
    assert on_gpu == on_cpu


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_that_is_spread_over_two_gpus(monkeypatch):
    model, queries = tiny("llama", num_hidden_layers=8), branching_queries()
    expected = np.concatenate([plain(model, query) for query in queries])
    size = sum(parameter.nbytes for parameter in model.parameters())
    monkeypatch.setattr(placement, "USABLE", 0.8 * size / torch.cuda.mem_get_info(0)[0])
    scorer = TransformerScorer(placement.place(model, ["cuda:0", "cuda:1"]))
    assert len({parameter.device for parameter in model.parameters()}) == 2
    np.testing.assert_allclose(np.concatenate(scorer.surprisal(queries)), expected, atol=1e-6)
