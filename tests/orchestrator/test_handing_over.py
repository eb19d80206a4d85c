"""The results folder, `export`, provenance, copied workspaces, MLflow's pages, and the disk."""

import json
import re
import shutil
import subprocess
from urllib.parse import unquote

import pytest

from orchestrator.workspace.provenance import shown_value, without_secrets
from tests.trainings import MODELS, write_text

PLAN = """
    matrix: {rate: [1, 2]}
    steps:
      numbers: {task: toy.numbers, params: {source: start.txt}}
      fit: {task: toy.fit, params: {rate: $rate}}
      report: {task: report, gather: all, params: {results: $fit}}
"""
TRAINING = f"""
    matrix: {{rate: [0.01, 0.02]}}
    steps:
      text: {{task: lm.corpus, params: {{train: text.txt, valid: 4, tokenizer: word}}}}
      lm:
        task: lm.train
        params:
          corpus: $text
          model: {MODELS["gpt2"] | {"width": 160}}
          learning_rate: $rate
          epochs: 2
          keep: {{steps: 0}}
      report: {{task: report, gather: all, params: {{results: $lm, values: valid_loss, figures: []}}}}
"""


@pytest.fixture
def study(project):
    project.write("start.txt", "5")
    project.plan(PLAN)
    return project


def test_the_results_folder_is_named_by_axes_and_stays_current(study):
    assert "results/plan/report/report.html" in study.run()
    folder = study.workspace / "results/plan"
    assert sorted(path.parent.name for path in folder.glob("fit/*/fit.parquet")) == ["rate=1", "rate=2"]
    mine = study.write("workspace/results/plan/fit/notes.txt", "mine")
    (link := folder / "paper.tex").symlink_to(mine)
    (empty := folder / "drafts").mkdir()
    study.run("--set", "rate=[2, 4]")
    assert link.is_symlink() and empty.is_dir()
    assert sorted(path.name for path in folder.glob("fit/rate*")) == ["rate=2", "rate=4"] and mine.exists()


def test_an_export_stands_alone_and_says_how_it_was_made_without_secrets(study, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "open-sesame")
    (plan := study.folder / "plan.yaml").write_text(plan.read_text() + "# hf_" + "a" * 30 + "\n")
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in (["init", "-q"], ["add", "plan.yaml", "toys.py"], ["commit", "-qm", "A study"]):
        subprocess.run([*git, *command], cwd=study.folder, check=True)
    options = ["--set", "numbers.anything=https://me:open-sesame@example.org"]
    study.run(*options, mlflow=True)
    study.call("export", "plan.yaml", "out", *options)
    assert "is not empty" in study.call("export", "plan.yaml", "out", *options, code=2)
    moved = (study.folder / "out").rename(study.folder / "elsewhere")
    links = re.findall(r'href="([^"]*)"', (moved / "index.html").read_text())
    assert {"report/report.html", "fit/fit.csv", "fit/fit.parquet", "plan.files/toys.py"} <= {*links}
    assert all((moved / unquote(link)).is_file() for link in links)
    made = json.loads((moved / "provenance.json").read_text())
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=study.folder, text=True).strip()
    assert made["git"] == {"commit": commit, "dirty": False} and made["command"].startswith("orchestrator run")
    assert [file["name"] for file in made["files"]] == ["start.txt"] and "torch" in made["libraries"]
    assert commit in (moved / "report/report.html").read_text()
    for path in (*moved.rglob("*"), *study.workspace.glob("mlflow/**/*"), *study.workspace.glob("provenance/*")):
        assert path.is_dir() or not re.search(b"sesame|hf_aaa", path.read_bytes()), path


def test_secrets_are_hidden_and_a_models_tokens_are_not():
    text = "aws_secret_access_key: ABCDEFGH/1\npassword: Tr0ub4dor&3xyz.PW\nhf_token: $my_variable"
    assert without_secrets(text) == 'aws_secret_access_key: "[hidden]"\npassword: "[hidden]"\nhf_token: $my_variable'
    code = 'eos_token: str = "<|endoftext|>"\ntoken = position_of_last\napi_key = "%s"'
    assert without_secrets(code % "abcdefgh", is_code=True) == code % "[hidden]"
    assert (shown_value("judge.api_key", "sk-1234567"), shown_value("eos_token", "<|endoftext|>")) == (
        "[hidden]",
        "<|endoftext|>",
    )


def test_an_export_keeps_includes_apart_hides_an_axis_password_and_owns_up_to_edits(project):
    for name in "ab":
        (project.folder / name).mkdir()
        project.write(
            f"{name}/own.py",
            f"from orchestrator import Task\nclass T(Task, name='{name}'):\n  x: str\n  def run(self, context): ...",
        )
    text = "include: [a/own.py, b/own.py]\nmatrix: {x: ['https://me:sesame@example.org']}\n"
    text += "steps: {a: {task: a, params: {x: $x}}}\n"
    project.write("plan.yaml", text)
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "A study"]):
        subprocess.run(["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *command], check=True)
    project.run()
    project.write("plan.yaml", text + "# An edit.")
    project.call("export", "plan.yaml", "out")
    made = (project.folder / "out/provenance.json").read_text()
    assert "sesame" not in made + (project.folder / "out/index.html").read_text() and json.loads(made)["git"]["dirty"]
    assert "pending" in project.call("status", "out/plan.files/plan.yaml")


def test_a_copied_workspace_is_read_without_its_input_files(study):
    study.run()
    shutil.copytree(study.workspace, study.folder / "there/workspace", symlinks=True)
    for name in ("plan.yaml", "toys.py"):
        shutil.copy(study.folder / name, study.folder / "there")
    (study.folder / "start.txt").unlink()
    there = ["there/plan.yaml", "--workspace", "there/workspace"]
    assert "4 done" in study.call("status", *there) and "\n7" in study.call("results", *there, "numbers")
    assert "start.txt does not exist" in study.call("run", *there, code=2)


def test_a_training_in_mlflow_and_on_disk(project):
    import mlflow

    write_text(project.folder / "text.txt", "train", 40)
    project.plan(TRAINING)
    project.run(mlflow=True)
    first, second = project.workspace.glob("results/plan/lm/*/weights/step-0/model.safetensors")
    assert first.samefile(second) and re.search(r"On disk: .*lm \d+ MB", project.call("status", "plan.yaml"))

    project.workspace = project.workspace.rename(project.folder / "moved")
    project.cli("run", "plan.yaml", "--workspace", "moved")
    runs = project.runs()
    run, page = runs["lm rate=0.01"], runs["lm rate=0.01"].data.tags["mlflow.note.content"]
    assert run.info.run_name == "lm 0.01" and run.data.params["corpus"] == "text"
    assert not {"optimizer", "schedule.factor", "patience"} & run.data.params.keys()
    assert run.data.tags["orchestrator.weights"].startswith(str(project.workspace))
    assert "Read: [text](" in page and "Reported in: [report](" in page
    assert len([name for name in runs["report"].data.metrics if name.startswith("valid_loss/")]) == 4
    model = mlflow.pyfunc.load_model(f"{run.info.artifact_uri}/model")
    assert model.predict(["Alice copied the list"])[0] > 0 and not list(
        project.workspace.glob("mlflow/**/*.safetensors")
    )

    there = ["--workspace", "moved"]
    project.call("export", "plan.yaml", "out", "--weights", *there)
    assert (project.folder / "out/lm/rate=0.01/weights/best/model.safetensors").stat().st_size > 1e6
    project.plan(TRAINING + "      more: {task: lm.train, params: {continue_from: $lm, epochs: 3}}")
    project.run("--only", "lm", *there)
    assert "optimiser's state" not in project.call("gc", "--optimizer-states", *there)
    project.plan(TRAINING)
    project.call("gc", "--optimizer-states", "--yes", *there)
    assert not list(project.workspace.rglob("optimizer.safetensors")) and "Nothing to do" in project.run(*there)
    project.plan(TRAINING + "      more: {task: lm.train, params: {continue_from: $lm, epochs: 3}}")
    assert "`gc` dropped its optimiser's state" in project.run(*there, code=2)


def test_results_shows_an_unfinished_training(project):
    project.plan("steps: {sum: {task: toy.sum, params: {source: one.txt}}}")
    project.write("one.txt", "7")
    project.interrupt("step 3")
    assert re.search(r"unfinished +2 +14", project.call("results", "plan.yaml", "sum"))
