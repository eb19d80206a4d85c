"""`orchestrator translate`: passes standard input through a finished job's model."""

import sys
from collections.abc import Iterator
from itertools import islice
from typing import Annotated

import typer

from orchestrator import Input, InputError

LINES_AT_ONCE = 1000


def translate(
    result: Input,
    memory: Annotated[bool, typer.Option("--memory", help="Show the memory's tokens in brackets.")] = False,
) -> Iterator[str]:
    """Translate standard input, a sentence a line, with the model of a training or an evaluation."""
    import torch

    from tasks.mt.evaluate import Evaluate
    from tasks.mt.subwords import LONGEST_SENTENCE, encode
    from tasks.mt.train import Train

    task = result.params
    if isinstance(task, Train):
        task = Evaluate.model_validate({"model": result, "split": "train"})
    if not isinstance(task, Evaluate):
        raise InputError(
            f"the step runs {task.__task__.name}, which does not translate; name one that trains or evaluates."
        )
    model, lines = task.load_model(-1, "cuda" if torch.cuda.is_available() else "cpu"), _input_lines()
    while batch := list(islice(lines, 1 if sys.stdin.isatty() else LINES_AT_ONCE)):
        sources = encode(model.subwords.source, texts := list(filter(None, batch)))
        if long := next((text for text, ids in zip(texts, sources, strict=True) if len(ids) > LONGEST_SENTENCE), None):
            raise InputError(
                f"the line that begins '{long[:40]}' has over {LONGEST_SENTENCE} tokens; give one sentence a line."
            )
        outputs = map(model.annotated if memory else model.hypothesis, task.translate(model, sources))
        yield "\n".join(line and next(outputs) for line in batch)


def _input_lines() -> Iterator[str]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            yield line.decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise InputError(f"line {number} of the input is not UTF-8 text; save it as UTF-8.") from None
