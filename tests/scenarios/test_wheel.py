"""The examples of the kit, run from an installed wheel."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from orchestrator import run_task
from orchestrator.task.inputs import located
from tests.trainings import weights

ROOT = Path(__file__).parents[2]


@pytest.fixture
def installed(project, tmp_path_factory):
    """A project with the examples, whose commands take the product from a wheel and not from the clone."""
    folder = tmp_path_factory.mktemp("wheel")
    for name in ("orchestrator", "tasks", "models", "plans"):
        shutil.copytree(ROOT / name, folder / name)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index"]
    subprocess.run([*pip, "wheel", *offline, "--no-build-isolation", "."], cwd=folder, check=True)
    subprocess.run([*pip, "install", *offline, "--target", folder / "site-packages", *folder.glob("*.whl")], check=True)
    project.environment["PYTHONPATH"] = str(folder / "site-packages")
    where = [sys.executable, "-c", "import tasks.kit; print(tasks.kit.__file__)"]
    assert subprocess.check_output(where, env=project.environment, text=True).startswith(str(folder))
    shutil.copytree(ROOT / "examples", project.folder, dirs_exist_ok=True)
    return project


def test_the_examples_are_short_and_use_only_public_names():
    for path in (ROOT / "examples" / name for name in ("probe.py", "recurrent.py")):
        lines = path.read_text().splitlines()
        modules = {line.split()[1] for line in lines if line.strip().startswith(("from ", "import "))}
        assert len(lines) < 60 and {name for name in modules if "torch" not in name} == {"orchestrator", "tasks.kit"}


def test_a_probe_of_a_hub_model(installed, gpt2):
    installed.cli("run", "probe.yaml")
    rows = installed.table("mentions", plan="probe.yaml").group_by("mention").aggregate([("surprisal", "mean")])
    first, second = rows.sort_by("mention")["surprisal_mean"].to_pylist()
    assert second < first / 3
    assert max(installed.table("report", "contrasts", plan="probe.yaml")["high"].to_pylist()) < 0


def test_a_recurrent_model_is_killed_resumed_and_scored(installed):
    running = installed.start("run", "recurrent.yaml")
    running.until(lambda: list(installed.workspace.glob("jobs/*/*/checkpoints/[0-9]*")))
    running.kill()
    assert "gru: from a checkpoint at step" in installed.cli("run", "recurrent.yaml")
    assert installed.table("recall", plan="recurrent.yaml")["n"].to_pylist() == [23] * 3

    text, gru, *_ = installed.status(plan="recurrent.yaml")
    task = located(installed.load(plan="recurrent.yaml").study.jobs[gru["key"]].task, lambda _: Path(text["folder"]))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        assert weights(Path(gru["folder"])) == weights(run_task(task, installed.folder / "undisturbed").folder)
    finally:
        torch.set_num_threads(threads)
