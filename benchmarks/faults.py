"""The long fault test: kills workers, actors, nodes and the driver of a plan on a three-node cluster on loopback."""

import argparse
import tempfile
import time
from pathlib import Path

from tests.faults import run_with_faults
from tests.project import Project
from tests.servers import Cluster


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    began = time.monotonic()
    with Cluster(dashboard=False) as cluster, tempfile.TemporaryDirectory() as folder, Project(Path(folder)) as project:
        for _ in range(3):  # Two for the training, so that actors work beside it.
            cluster.add_node()
        counts = list(range(2, 10 + arguments.faults * 2 // 3))
        struck = run_with_faults(
            project, cluster, arguments.faults, arguments.seed, counts, epochs=arguments.faults // 10
        )
    print(f"Equal to an undisturbed run after {dict(struck)}, in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
