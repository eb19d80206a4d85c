"""Measures peak memory, each case in a process of its own."""

import argparse
import resource
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.harness import own_process
from orchestrator import run_task
from tasks.lm.corpus import Corpus
from tasks.vignettes.build import Build
from tasks.vignettes.score import Score


def _measured(case: Callable[..., None], *arguments: Any) -> float:
    with tempfile.TemporaryDirectory() as folder:
        case(Path(folder), *arguments)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def peak_megabytes(case: Callable[..., None], *arguments: Any) -> float:
    with own_process() as process:
        return process.submit(_measured, case, *arguments).result()


def score(folder: Path, model: str, copies: int) -> None:
    """690 vignettes for each copy. Each copy has its own preface, so that none shares work with another."""
    frames = {
        str(n): {"preface": f"On day {n}, Alice copied these words:", "prompt": "She read them again:"}
        for n in range(copies)
    }
    vignettes = run_task(Build.model_validate({"frames": frames}), folder)
    run_task(Score.model_validate({"model": model, "vignettes": vignettes}), folder)


def tokenize(folder: Path, text: Path, megabytes: int) -> None:
    """The text over and over. Each copy's words get a suffix now and then, so that new words keep coming."""
    lines = text.read_text(encoding="utf-8").splitlines()
    with (folder / "large.txt").open("w", encoding="utf-8") as file:
        while (copy := file.tell()) < megabytes * 1e6:
            file.writelines(line.replace("s ", f"s{copy % 997} ", 1) + "\n" for line in lines)
    del lines
    run_task(Corpus.model_validate({"train": folder / "large.txt"}), folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = parser.add_subparsers(dest="case", required=True)
    cases.add_parser("scoring").add_argument("--model", default="openai-community/gpt2")
    cases.add_parser("corpus").add_argument("text", type=Path, help="a text file, which is repeated up to 500 MB")
    arguments = parser.parse_args()
    if arguments.case == "corpus":
        small, large = (peak_megabytes(tokenize, arguments.text, megabytes) for megabytes in (50, 500))
        print(f"50 MB of text: {small:.0f} MB; 500 MB of text: {large:.0f} MB; ratio {large / small:.2f}")
        return
    few, many = (peak_megabytes(score, arguments.model, copies) for copies in (1, 10))
    print(f"690 vignettes: {few:.0f} MB; 6,900 vignettes: {many:.0f} MB; ratio {many / few:.2f}")


if __name__ == "__main__":
    main()
