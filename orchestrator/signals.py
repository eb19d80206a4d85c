"""Turns Ctrl-C and a batch scheduler's signals into a request to stop."""

import signal
import time
from typing import Any

INTERRUPTED, REQUEUE = 130, 75
LONGEST_STOP_SECONDS = 100.0
# Seconds that trainings get to save a checkpoint, and the exit code.
_SIGNALS = {
    signal.SIGINT: (4.0, INTERRUPTED),
    signal.SIGHUP: (4.0, INTERRUPTED),
    signal.SIGTERM: (LONGEST_STOP_SECONDS, REQUEUE),
    signal.SIGUSR1: (LONGEST_STOP_SECONDS, REQUEUE),
}
LAST_WORDS_SECONDS = 3.0


class StopRequest:
    def __init__(self) -> None:
        self.exit_code: int | None = None
        self._deadline: float | None = None

    def listen(self, *, to_keyboard: bool) -> None:
        """Until work begins Ctrl-C can simply raise. Call this again then, as Ray has installed handlers of its own."""
        for number in _SIGNALS.keys() - ([] if to_keyboard else [signal.SIGINT]):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # `nohup` means to go on.
                signal.signal(number, self._receive)

    def _receive(self, number: int, _: Any) -> None:
        seconds, code = _SIGNALS[signal.Signals(number)]
        if self._deadline is None:
            self._deadline, self.exit_code = time.monotonic() + seconds, code
        elif number == signal.SIGINT:
            self._deadline = time.monotonic()

    def work_deadline(self) -> float | None:
        return self._deadline

    def final_deadline(self) -> float | None:
        """Leaves a moment to tell MLflow what was interrupted."""
        return None if self._deadline is None else self._deadline + LAST_WORDS_SECONDS
