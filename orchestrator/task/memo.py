"""Answers that are looked up once and then kept in the workspace, such as a hub model's commit."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_memo: ContextVar[dict[str, str] | None] = ContextVar("memo", default=None)


@contextmanager
def remembering(memo: dict[str, str]) -> Iterator[None]:
    """Make `remember` read from and add to `memo` during the block."""
    token = _memo.set(memo)
    try:
        yield
    finally:
        _memo.reset(token)


def remember(question: str, look_up: Callable[[], str]) -> str:
    """For validators: the answer that this workspace got the first time, so that keys do not drift."""
    memo = _memo.get()
    if memo is None:
        return look_up()
    if question not in memo:
        memo[question] = look_up()
    return memo[question]
