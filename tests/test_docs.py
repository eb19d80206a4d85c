"""Every plan in the docs is expanded and checked against the schema, and every command is parsed."""

import json
import re
import shlex
from pathlib import Path

import jsonschema
import pytest
from typer.main import get_command

from orchestrator.cli.app import app
from orchestrator.plan.reader import SHIPPED
from orchestrator.plan.syntax import Place, parse
from tests.test_shipped_plans import study_of

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
SCHEMA = jsonschema.Draft202012Validator(json.loads((SHIPPED / "plan.schema.json").read_text()))


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def problems(text):
    return [error.message for error in SCHEMA.iter_errors(parse(text, lambda line: Place(str(line), ROOT)).plain())]


@pytest.mark.parametrize(
    ("page", "text"), [pytest.param(page, text, id=page.name) for page in PAGES for text in blocks(page, "yaml")]
)
def test_plans_in_the_docs(page, text, project):
    for name in re.findall(r"(?:train|valid)\.(?:pt|en)", text):
        project.write(name, "a sentence")
    project.write("items.csv", "item,condition,sentence,critical\n1,ambiguous,a b,1\n1,plain,c b,1")
    if "my_tasks.py" in text:
        project.write("my_tasks.py", blocks(page, "python")[0])
    assert problems(text) == []
    for job in study_of(project.write("plan.yaml", text)).jobs.values():
        job.task.check()


@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.yaml")), ids=lambda path: path.name)
def test_shipped_plans_fit_the_schema(path):
    assert path.read_text().startswith("# yaml-language-server: $schema=plan.schema.json\n")
    assert problems(path.read_text()) == []


@pytest.mark.parametrize("params", ["{epoch: 3}", "{epochs: many}", "{model: {kind: gpt3}}"])
def test_the_schema_notices_mistakes(params):
    assert problems(f"steps: {{lm: {{task: lm.train, params: {params}}}}}")


@pytest.mark.parametrize(
    "line",
    [
        line
        for page in PAGES
        for text in blocks(page, "sh")
        for line in re.findall(r"(?:^|\| )orchestrator (.*)", text, re.MULTILINE)
    ],
)
def test_commands_in_the_docs(line):
    name, *arguments = shlex.split(line, comments=True)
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
