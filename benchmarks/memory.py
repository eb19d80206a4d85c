"""Measures peak memory, each case in a process of its own."""

import argparse
import resource
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from benchmarks.harness import own_process
from orchestrator import run_task
from tasks.heads.ablate import Ablate
from tasks.lm.corpus import Corpus
from tasks.mt.corpus import Corpus as Pairs
from tasks.surprisal.score import Score as Surprisal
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


def read(folder: Path, model: str, sentences: Path, copies: int) -> None:
    """Each copy's sentences begin with its number, so that none shares work with another."""
    lines = sentences.read_text(encoding="utf-8").splitlines()
    (folder / "texts.txt").write_text("".join(f"{n}: {line}\n" for n in range(copies) for line in lines), "utf-8")
    began = time.monotonic()
    run_task(Surprisal.model_validate({"model": model, "texts": folder / "texts.txt"}), folder)
    print(f"{copies * len(lines):,} texts: {time.monotonic() - began:.0f} s, loading included")


def sweep(folder: Path, model: str, copies: int) -> None:
    """24 vignettes for each copy, without each layer's heads in turn."""
    vignettes = run_task(Build(sets=8, rotations=copies), folder)
    run_task(Ablate.model_validate({"model": model, "vignettes": vignettes, "each": "layer"}), folder)


def tokenize(folder: Path, text: Path, megabytes: int) -> None:
    """The text over and over. Each copy's words get a suffix now and then, so that new words keep coming."""
    lines = text.read_text(encoding="utf-8").splitlines()
    with (folder / "large.txt").open("w", encoding="utf-8") as file:
        while (copy := file.tell()) < megabytes * 1e6:
            file.writelines(line.replace("s ", f"s{copy % 997} ", 1) + "\n" for line in lines)
    del lines
    run_task(Corpus.model_validate({"train": folder / "large.txt"}), folder)


def pairs(folder: Path, ted: Path, count: int) -> None:
    """TED's Portuguese pairs over and over, as one table. Each copy has some new words, and a share is held out."""
    both = [(ted / f"{side}.train").read_text(encoding="utf-8").splitlines() for side in ("pt", "en")]
    with (folder / "pairs.tsv").open("w", encoding="utf-8") as file:
        for number, pair in enumerate(islice(cycle(zip(*both, strict=True)), count)):
            print(*(side.replace("s ", f"s{number // len(both[0])} ", 1) for side in pair), sep="\t", file=file)
    run_task(Pairs.model_validate({"train": folder / "pairs.tsv", "valid": 1000}), folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = parser.add_subparsers(dest="case", required=True)
    parser.add_argument("--model", default="openai-community/gpt2")
    for name in ("scoring", "heads"):
        cases.add_parser(name)
    cases.add_parser("texts").add_argument("text", type=Path, help="a file with a sentence on each line")
    cases.add_parser("corpus").add_argument("text", type=Path, help="a text file, which is repeated up to 500 MB")
    (parallel := cases.add_parser("pairs")).add_argument("text", type=Path, help="TED's folder pt_to_en")
    parallel.add_argument("--pairs", type=int, default=1_000_000, help="in the smaller corpus")
    arguments = parser.parse_args()
    text = getattr(arguments, "text", None)
    case, given, unit = {
        "scoring": (score, [arguments.model], 1),
        "heads": (sweep, [arguments.model], 1),
        "texts": (read, [arguments.model, text], 1),
        "corpus": (tokenize, [text], 50),
        "pairs": (pairs, [text], getattr(arguments, "pairs", 0)),
    }[arguments.case]
    small, large = (peak_megabytes(case, *given, unit * times) for times in (1, 10))  # type: ignore[arg-type]
    print(f"{small:.0f} MB, and {large:.0f} MB for ten times as much; ratio {large / small:.2f}")


if __name__ == "__main__":
    main()
