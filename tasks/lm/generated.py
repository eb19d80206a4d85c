"""Toy text made by rule, for trying things out: short lists of nouns that come again, as in a vignette."""

import random
from collections.abc import Iterator

from tasks.vignettes.nouns import read_pool
from tasks.vignettes.wording import PLAIN

LINES = {"train": 20_000, "valid": 200, "test": 200}
LIST_LENGTH = 4
"""Every line then has 36 word tokens.

With that context the lists keep their places, and copying is learnt in seconds.
"""


def generated_lines(split: str) -> Iterator[str]:
    generator, nouns = random.Random(split), [noun.word for nouns in read_pool("arbitrary", 1) for noun in nouns]
    for _ in range(LINES[split]):
        listed = ", ".join(generator.sample(nouns, LIST_LENGTH))
        yield f"{PLAIN.preface} {listed}. {PLAIN.brief_prompt} {listed}."
