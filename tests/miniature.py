"""Makes any plan small: tiny models, toy data and a few steps, with all its steps and axes left in place."""

import json
import re
from pathlib import Path

import pytest

from orchestrator.plan.syntax import Place, parse

HUB_MODEL = r"(?:openai-community|EleutherAI|distilbert)/[\w-]+"
CONDITIONS = ["ambiguous", "plain", *(f"{kind}_{form}" for kind in ("NPS", "NPZ", "MVRR") for form in ("AMB", "UAMB"))]
ITEMS = "".join(f"{item},{name},the {item} {name} fell,3,3\n" for item in range(3) for name in CONDITIONS)
NOUNS = json.dumps([[f"{first}{second}t" for second in "abcdefghij"] for first in "bcd"])
FILES = {
    "texts.txt": "The horse raced past the barn.\nThen it fell.",
    "nouns.txt": "\n".join(f"{first}{second}t" for first in "bcd" for second in "aeiou"),
    **dict.fromkeys(
        ["items.csv", "garden-paths.csv"], f"item,condition,sentence,critical,disambPosition_0idx\n{ITEMS}"
    ),
    **dict.fromkeys(["random_lists.json", "categorized_lists.json"], NOUNS),
    **dict.fromkeys(["train.pt", "train.en", "valid.pt", "valid.en"], "a sentence\nand a second one"),
}


def shrink(step, needs_all_sets):
    params = step.setdefault("params", {})
    model = params.get("model") or {}
    step.pop("resources", None)
    match step["task"]:
        case "vignettes.build":
            params |= {"rotations": 1} | ({} if needs_all_sets else {"sets": 2})
        case "heads.ablate":
            params["where"] = {"noun_set": 0}
        case "lm.corpus":
            params |= {"source": "generated", "path": None, "max_tokens": 5000}
        case "recall.corpus":
            params |= {"train": 64, "valid": 8, "test": 4}
        case "mt.corpus" if "source" in params:
            params |= {"source": "generated", "pair": None, "path": None, "max_pairs": 16}
        case "mt.train" if "continue_from" not in params:
            if isinstance(model, dict):
                params["model"] = model | {"layers": 1, "width": 16, "feed_forward": 16}
        case "lm.train" if "continue_from" in params:
            params["max_steps"] = 2
        case "lm.train":
            params |= {"max_steps": 1, "batch_size": 2}
            if isinstance(model, dict) and "pretrained" not in model and model.get("kind", "gpt2") == "gpt2":
                params["model"] = model | {"width": 24, "context": 512}  # A toy tokenizer makes long texts.
            if isinstance(model, dict) and "splits" in model:
                params["model"] = model | {"splits": [20]}


@pytest.fixture(scope="session")
def narrow_gpt2(gpt2, tmp_path_factory):
    """GPT-2's tokenizer, context and heads, with random weights of width 24."""
    from transformers import AutoTokenizer

    from tests.models.architectures import tiny

    folder = tmp_path_factory.mktemp("narrow-gpt2")
    sizes = {"n_embd": 24, "n_layer": 12, "n_head": 12, "n_positions": 1024}
    tiny("gpt2", vocab_size=50257, **sizes).float().save_pretrained(folder)
    AutoTokenizer.from_pretrained(gpt2).save_pretrained(folder)
    return folder


@pytest.fixture
def miniature(project, narrow_gpt2):
    """Writes the files that the docs name, and gives the function that writes a plan's miniature."""
    for name, text in FILES.items():
        project.write(name, text)

    def write(text, name):
        for model in set(re.findall(HUB_MODEL, text)):  # A folder of that name comes before the hub.
            (project.folder / model).parent.mkdir(exist_ok=True)
            (project.folder / model).symlink_to(narrow_gpt2)
        plan = parse(text, lambda line: Place(str(line), Path())).plain()
        for step in plan["steps"].values():
            shrink(step, "noun_set: " in text and "$range" in text)
        if "sample" in plan:
            plan["sample"]["count"] = 2
        project.write(name, json.dumps(plan))

    return write
