"""The docs' plans and commands are checked as they stand, and run at a small size."""

import io
import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
from typer.main import get_command

from orchestrator.cli.app import app
from orchestrator.plan.reader import SHIPPED, find_plan
from orchestrator.plan.syntax import Place, parse
from tests.test_shipped_plans import study_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCHEMA = jsonschema.Draft202012Validator(json.loads((SHIPPED / "plan.schema.json").read_text()))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    lines = (line for text in blocks(page, "sh") for line in re.findall(r"(?m)(?:^|\| )orchestrator (.*)", text))
    return [shlex.split(line, comments=True) for line in lines]


def problems(text):
    return [error.message for error in SCHEMA.iter_errors(parse(text, lambda line: Place(str(line), ROOT)).plain())]


PLANS = [pytest.param(page, text, id=page.name) for page in PAGES for text in blocks(page, "yaml")]


@pytest.mark.parametrize(("page", "text"), PLANS)
def test_plans_in_the_docs(page, text, project, miniature):
    project.write("my_tasks.py", blocks(ROOT / "docs/extending.md", "python")[0])
    assert problems(text) == []
    for job in study_of(project.write("plan.yaml", text)).jobs.values():
        job.task.check()


def test_the_readmes_study_runs(project, miniature):
    miniature(blocks(PAGES[0], "yaml")[0], "sizes.yaml")
    first, again, status, _ = (project.call(*command) for command in commands(PAGES[0]) if command != ["ui"])
    assert "Finished" in first and "Nothing to do" in again and "pending" in status
    assert "repeat_surprisal" in (project.folder / "items.csv").read_text()


@pytest.mark.long
@pytest.mark.parametrize(("page", "text"), PLANS[1:])
def test_plans_in_the_docs_run(page, text, project, miniature):
    project.write("my_tasks.py", blocks(ROOT / "docs/extending.md", "python")[0])
    miniature(text, "plan.yaml")
    project.run()
    assert set(project.states()) == {"done"}


@pytest.mark.long
@pytest.mark.parametrize("page", ["commands.md", "surprisal.md", "translation.md"])
def test_the_commands_that_begin_a_page_run(page, project, miniature, monkeypatch):
    (_, name), *others = commands(ROOT / "docs" / page)[: 4 if page == "commands.md" else 3]
    project.call("init", name)
    miniature((project.folder / f"{name}.yaml").read_text(), f"{name}.yaml")
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"el gato\n")))
    assert all(project.call(*command) for command in others)


@pytest.mark.long
@pytest.mark.parametrize("command", commands(ROOT / "docs/results.md"), ids=lambda command: command[1])
def test_the_commands_of_the_results_run(command, project, miniature):
    miniature((ROOT / command[1] if "/" in command[1] else find_plan(command[1])).read_text(), "plan.yaml")
    assert "Finished" in project.run(*(each.replace(", meteor", "") for each in command[2:]))


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_plans_fit_the_schema(path):
    assert path.read_text().startswith("# yaml-language-server: $schema=plan.schema.json\n")
    assert problems(path.read_text()) == []


@pytest.mark.parametrize("params", ["{epoch: 3}", "{epochs: many}", "{model: {kind: gpt3}}"])
def test_the_schema_notices_mistakes(params):
    assert problems(f"steps: {{lm: {{task: lm.train, params: {params}}}}}")


@pytest.mark.parametrize("command", [command for page in PAGES for command in commands(page)], ids=" ".join)
def test_commands_in_the_docs(command):
    name, *arguments = command
    assert get_command(app).commands[name].make_context(name, arguments).params


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        assert (linked := page.parent / target if target else page).exists()
        if anchor:
            assert anchor in [
                re.sub(r"[^\w -]", "", title).lower().replace(" ", "-")
                for title in re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            ]
