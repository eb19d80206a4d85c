"""Many calls to MLflow's SQLite store as one transaction. Each would commit by itself, and wait for the disk."""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path


class _Shared(sqlite3.Connection):
    """What MLflow takes for its transactions are savepoints."""

    def commit(self) -> None:
        self.execute("RELEASE call")
        self.execute("SAVEPOINT call")

    def rollback(self) -> None:
        if self.in_transaction:  # On a full disk, SQLite may have given it all up.
            self.execute("ROLLBACK TO call")

    def close(self) -> None:
        pass


_shared = ContextVar[_Shared | None]("shared", default=None)


def _connect(*_: object) -> _Shared | None:
    return _shared.get()


@contextmanager
def one_transaction(database: Path, committed: Callable[[], None]) -> Iterator[None]:
    """SQLAlchemy's new connections in this thread all join it. The calls before an error still count."""
    from sqlalchemy import Engine, event

    if not event.contains(Engine, "do_connect", _connect):
        event.listen(Engine, "do_connect", _connect)
    connection = sqlite3.connect(database, timeout=30, factory=_Shared)
    token = _shared.set(connection)
    try:
        # MLflow's own request for foreign keys would come too late, and a spill would shut out its UI.
        connection.executescript("PRAGMA foreign_keys = ON; PRAGMA cache_spill = OFF; BEGIN IMMEDIATE; SAVEPOINT call")
        try:
            yield
        finally:
            if connection.in_transaction:
                connection.execute("RELEASE call")  # This fails in any other transaction than ours.
                connection.execute("COMMIT")
                committed()
    finally:
        _shared.reset(token)
        sqlite3.Connection.close(connection)
