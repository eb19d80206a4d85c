"""The errors that are shown to a user as one sentence, without a traceback."""

import difflib
import re
from collections.abc import Iterable


class InputError(ValueError):
    """A plan, an option or a file is wrong (exit code 2).

    Raised while parameters are checked, `field` (such as `model.heads`) places the message in the plan.
    """

    def __init__(self, message: str, *, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class JobError(RuntimeError):
    """A job cannot go on, for a reason that the message states in full (exit code 1).

    One that `repeats` would only come again, so later launches do not retry it unasked.
    """

    def __init__(self, message: str, *, repeats: bool = False) -> None:
        super().__init__(message)
        self.repeats = repeats


class Stopped(BaseException):
    """A job has saved its progress and ends because the launch is stopping."""


def did_you_mean(word: object, choices: Iterable[str]) -> str | None:
    near = difflib.get_close_matches(str(word), list(choices), n=1)
    return f"did you mean '{near[0]}'?" if near else None


def suggest(word: object, choices: Iterable[object]) -> str:
    """The likely fix for an unknown word: the nearest choice, or else all of them."""
    names = [str(choice) for choice in choices]
    if near := did_you_mean(word, names):
        return near
    if not names:
        return "there are none."
    return f"choose from {', '.join(names[:30])}{', …' if len(names) > 30 else ''}."


def without_password(text: str) -> str:
    """Its addresses, as they may be shown."""
    return re.sub(r"(?<=://)[^/\s]*@", "", text)
