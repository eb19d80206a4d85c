"""Real scoring from a folder with a user's own `tasks.py` and `models/`, offline, and on loopback alone."""

from tests.scenarios.privacy import run_watched


def test_gpt2_is_scored_offline_and_in_private(project, gpt2):
    for name in ("tasks.py", "models/__init__.py"):
        project.write(name, "raise SystemExit('the wrong module')")
    project.write(
        "plan.yaml",
        """
        steps:
          stimuli: {task: vignettes.build, params: {sets: 3, rotations: 1}}
          recall: {task: vignettes.score, params: {model: openai-community/gpt2, vignettes: $stimuli}}
          report: {task: vignettes.report, params: {scores: $recall}}
        """,
    )
    output = run_watched(project, "run", "plan.yaml")
    assert "Repeat surprisal (%)" in output and "report.html" in output
    repeat, permute, novel = project.table("report")["repeat_surprisal"].to_pylist()
    assert repeat < 10 < permute < 80 < novel
    assert project.runs()["recall"].data.metrics["repeat_surprisal/repeat"] == repeat
