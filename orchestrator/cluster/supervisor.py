"""The entry point of a submitted launch. It starts the driver again if that is killed, as when memory runs out."""

import os
import signal
import subprocess
import sys
import time

RESTARTED = "ORCHESTRATOR_RESTARTED"
MOST_DEATHS = 5
"""Within an hour."""


def main() -> int:
    stopping, deaths = [], list[float]()
    signal.signal(signal.SIGTERM, lambda *_: stopping.append(True))  # Ray sends it to the driver as well.
    while (code := subprocess.call([sys.executable, "-m", "orchestrator", *sys.argv[1:]])) < 0 and not stopping:
        deaths = [*(each for each in deaths if each > time.monotonic() - 3600), time.monotonic()]
        if len(deaths) >= MOST_DEATHS:
            print(f"The driver died {MOST_DEATHS} times within an hour; give the head more memory.", flush=True)
            return 1
        print(f"The driver died of {signal.Signals(-code).name}, and starts again.", flush=True)
        os.environ[RESTARTED] = "1"
    return code


if __name__ == "__main__":
    sys.exit(main())
