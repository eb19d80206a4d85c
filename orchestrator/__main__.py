"""`python -m orchestrator`."""

import sys
from pathlib import Path

# `-m` puts the current folder first on the path, where a user's files could shadow the libraries.
if sys.path[0] == str(Path.cwd()) and Path.cwd() != Path(__file__).parent.parent:
    del sys.path[0]

from orchestrator.cli.app import main

main()
