"""The text around the lists: frames, and fillers of a given kind and length. All of it is model-written."""

import random
import re
from itertools import accumulate
from typing import Literal

from orchestrator import File, InputError, Params
from tasks.readers.text import lines
from tasks.vignettes.nouns import MATERIALS

FrameName = Literal["plain", "name", "comma", "shuffled-preface", "shuffled-prompt"]
FillerName = Literal["intact", "scrambled", "incongruent"]

BRIEF_BELOW = 12
"""A `between` of fewer tokens has no filler, and the frame's brief prompt."""


class Frame(Params):
    preface: str
    """What stands before the first list."""
    prompt: str
    """What stands between the filler and the second list."""
    brief_prompt: str | None = None
    """The whole of `between` at lengths below 12. By default, the prompt."""


class Filler(Params):
    text: str | None = None
    """A story. Each length takes as many of its sentences as come nearest."""
    path: File | None = None
    """The story as a text file, in place of `text`."""
    scramble: bool = False
    """Shuffle the words within the sentences, and the sentences."""


PLAIN = Frame(
    preface="Early that morning, Alice copied the following list of words into her notebook:",
    prompt="Back at her desk, she read through the same list once more:",
    brief_prompt="She repeated them:",
)


def shuffled(items: list[str], generator: random.Random) -> list[str]:
    """Another order, unless there is none."""
    result = list(items)
    while result == items and len(set(items)) > 1:
        generator.shuffle(result)
    return result


def _scramble(sentence: str, generator: random.Random) -> str:
    """The closing punctuation keeps its place."""
    body = sentence.rstrip(".:!?")
    return " ".join(shuffled(body.split(), generator)) + sentence[len(body) :]


def frame_of(frame: FrameName | Frame, seed: int) -> Frame:
    if isinstance(frame, Frame):
        return frame
    generator, parts = random.Random(f"{seed} {frame}"), dict(PLAIN)
    match frame:
        case "name":
            parts |= {
                "prompt": "Back at his desk, Peter read through the same list once more:",
                "brief_prompt": "Peter repeated them:",
            }
        case "comma":
            parts = {name: text.replace(":", ",") for name, text in parts.items()}
        case "shuffled-preface":
            parts["preface"] = _scramble(PLAIN.preface, generator)
        case "shuffled-prompt":
            parts |= {name: _scramble(parts[name], generator) for name in ("prompt", "brief_prompt")}
    return Frame(**parts)


def _rough_tokens(text: str) -> int:
    """Words and punctuation marks.

    Vignettes are built before any tokenizer is known; scoring records the real count.
    """
    return len(re.findall(r"\w+|[^\w\s]", text))


def _sentences(filler: FillerName | Filler) -> list[str]:
    if not isinstance(filler, Filler):
        text = " ".join(lines(MATERIALS / ("other-story.txt" if filler == "incongruent" else "story.txt")))
    else:
        text = " ".join(lines(filler.path.path)) if filler.path else filler.text or ""
    return [sentence for sentence in re.split(r"(?<=[.!?。]) ", " ".join(text.split())) if sentence]


def between(label: str, filler: FillerName | Filler, frame: Frame, length: int, seed: int) -> str:
    """A filler and then the prompt, about `length` tokens in all. A longer story goes on from a shorter one."""
    if length < BRIEF_BELOW:
        return frame.brief_prompt or frame.prompt
    sentences = _sentences(filler)
    totals = list(accumulate(map(_rough_tokens, sentences), initial=_rough_tokens(frame.prompt)))
    if totals[-1] < 0.75 * length:
        raise InputError(
            f"the filler '{label}' gives about {totals[-1]} tokens, not {length}; "
            "use a longer text or a shorter length.",
            field="lengths",
        )
    chosen = sentences[: min(range(len(totals)), key=lambda count: abs(totals[count] - length))]
    if filler == "scrambled" or (isinstance(filler, Filler) and filler.scramble):
        generator = random.Random(f"{seed} scrambled")
        chosen = shuffled([_scramble(sentence, generator) for sentence in chosen], generator)
    return " ".join([*chosen, frame.prompt])
