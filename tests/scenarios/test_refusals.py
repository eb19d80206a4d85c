"""A bad plan ends with exit code 2 and one line, before any job starts."""

import pytest

PLAN = """
steps:
  stimuli: {task: vignettes.build, params: {sets: 1}}
  other: {task: toy.numbers}
  recall: {task: vignettes.score, params: {model: openai-community/gpt2, vignettes: $stimuli}}
"""


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stimuli.set_size=3", "steps.stimuli.params.set_size: unknown key; did you mean 'set_sizes'?"),
        ("stimuli.nouns=gone.txt", "gone.txt does not exist"),
        ("stimuli.set_sizes=12", "fewer than the set size 12"),
        ("recall.model=openai-community/gpt2-unknown", "unknown model 'openai-community/gpt2-unknown'"),
        ("recall.resources.cpus=4096", "steps.recall.resources: asks for 4096 CPUs"),
    ],
)
def test_refusal(project, gpt2, override, message):
    project.plan(PLAN)
    project.environment["HF_HUB_OFFLINE"] = "1"
    (line,) = project.cli("run", "plan.yaml", "--set", override, code=2).splitlines()
    assert message in line
    assert project.journal() == []


def test_a_ray_that_does_not_start_is_one_sentence(project):
    project.plan("steps: {numbers: {task: toy.numbers}}")
    project.environment["RAY_OVERRIDE_RESOURCES"] = '{"CPU": -1}'
    output = project.cli("run", "plan.yaml", code=1)
    assert "Error: Ray did not start (" in output and "Traceback" not in output
