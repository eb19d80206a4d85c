"""The long fault test, on hosts in network namespaces. It needs root, and what `make test-cluster` installs."""

import argparse
import tempfile
import time
from pathlib import Path

from tests.cluster.faults import run_with_faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=float("inf"), help="after which no more faults strike")
    arguments = parser.parse_args()
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        struck = run_with_faults(Path(folder), arguments.faults, arguments.seed, arguments.minutes)
    print(f"Equal to an undisturbed run after {dict(struck)}, in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
