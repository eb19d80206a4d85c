"""The shipped plans expand to the studies that they describe."""

from collections import Counter
from pathlib import Path

import pytest

from orchestrator.plan.expansion import expand
from orchestrator.plan.reader import find_plan, read_plan, shipped_plans
from orchestrator.task.files import remembering

JOBS = {
    "quickstart": {
        "vignettes.build": 2,
        "vignettes.score": 2,
        "vignettes.report": 2,
        "lm.corpus": 1,
        "lm.train": 1,
        "mt.corpus": 1,
        "mt.train": 2,
        "mt.evaluate": 2,
        "mt.report": 1,
    },
    "blimp": {"surprisal.pairs": 2},
    "reading": {"surprisal.score": 3},
    "verbatim-heads": {"heads.ablate": 2, "heads.score": 2},
    "memory-architectures": {"lm.train": 6 * 3 * 3, "select": 6 * 3},
    "memory-architectures-gpu": {"lm.train": 6 * 4 * 3, "select": 6 * 3},
    "own-nouns": {"vignettes.score": 2},
    "own-pairs": {"mt.train": 2},
    "own-text": {"lm.train": 4, "select": 1},
    "translation": {"mt.train": 1},
    "verbatim-gpt2": {"vignettes.score": 2 + 2 * 5},
    "verbatim-pythia": {"vignettes.score": 7 * 17},
    "verbatim-wikitext103": {"lm.train": 5, "vignettes.score": 6, "lm.perplexity": 6},
    "verbatim-wikitext2": {"lm.train": 3},
    "working-memory-cpu": {"mt.train": 3, "mt.evaluate": 5},
    # For each language and seed: twelve rows, which start from three models.
    "working-memory-ted": {"mt.train": 9 * (12 + 3), "mt.evaluate": 9 * 2 * (12 + 2 * 3)},
}


class AllKnown(dict):
    """A workspace's memo in which every hub model has a commit already, so that the hub is not asked."""

    def __contains__(self, question):
        return True

    def __missing__(self, question):
        return question


def study_of(path, *overrides):
    with remembering(AllKnown()):
        return expand(read_plan(path, overrides))


@pytest.mark.parametrize("name", shipped_plans())
def test_jobs(name, project):
    for own in ("nouns.txt", "text.txt", "texts.txt", "pairs.tsv"):
        project.write(own, "text")
    project.call("init", name)
    assert name in project.call("init")
    study = study_of(project.folder / f"{name}.yaml")
    assert JOBS[name].items() <= Counter(job.task.__task__.name for job in study.jobs.values()).items()


def test_the_comparison_of_recipes_shares_its_trainings_with_the_plans():
    gain = study_of(Path(__file__).parents[1] / "examples/translation-gain.yaml")
    memory = study_of(find_plan("working-memory-cpu"), "seed=[2]")
    assert gain.keys_of(["translator"]) == study_of(find_plan("translation")).keys_of(["translator"])
    assert gain.keys_of(["paper"]) < memory.keys_of(["train"])


def test_the_aids_add_up_to_the_plan_translation():
    aids = study_of(Path(__file__).parents[1] / "examples/translation-aids.yaml", "pairs=null")
    whole = study_of(find_plan("translation"), "translator.keep={epochs: [20, 21, 22, 23]}")
    assert whole.keys_of(["translator"]) < aids.keys_of(["translator"])
