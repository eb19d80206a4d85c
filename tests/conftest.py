"""Fixtures that all tests can use. Only `cli` needs Ray and MLflow."""

import os
from pathlib import Path

import pytest

from tests.project import Project

pytest_plugins = ["tests.miniature"]
SHARED = Path(__file__).parents[2] / "shared"

# Tests must not reach a cluster, a server or a workspace that the developer's shell points at.
for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS", "MLFLOW_TRACKING_URI", "ORCHESTRATOR_WORKSPACE"):
    os.environ.pop(name, None)
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", HF_HUB_DISABLE_TELEMETRY="1", RAY_USAGE_STATS_ENABLED="0")
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112 (Or the tests beside a launch would starve its workers.)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the reference values and corpora in ../shared, which are not part of the project")
    return SHARED


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A user's folder, which is also the current one."""
    monkeypatch.chdir(tmp_path)
    with Project(tmp_path) as opened:
        yield opened


@pytest.fixture(scope="session")
def trainings(tmp_path_factory):
    """Tiny trainings of every kind, on toy data."""
    from tests.trainings import Trainings

    return Trainings(tmp_path_factory.mktemp("trainings"))


@pytest.fixture(scope="session")
def gpt2():
    from tasks.loading.hub import find_model

    return find_model("openai-community/gpt2", None).folder()


@pytest.fixture(scope="session")
def tiny_gpt2(gpt2, tmp_path_factory):
    """A folder with GPT-2's tokenizer, a context of 128, and small random weights."""
    from transformers import AutoTokenizer

    from tests.models.architectures import tiny

    folder = tmp_path_factory.mktemp("tiny-gpt2")
    tiny("gpt2", vocab_size=50257).float().save_pretrained(folder)
    AutoTokenizer.from_pretrained(gpt2).save_pretrained(folder)
    return folder
