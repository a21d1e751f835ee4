"""The nonces of recent requests. They are on disk, so that a request cannot be replayed after a restart."""

import sqlite3
from pathlib import Path

from fedledger.errors import Unreachable

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS nonces (nonce TEXT PRIMARY KEY, time REAL);
CREATE INDEX IF NOT EXISTS nonces_by_time ON nonces (time);
"""


class Nonces:
    """Remembers each nonce for `lifetime` seconds. Callers take turns."""

    def __init__(self, path: Path, lifetime: float) -> None:
        self._sql = sqlite3.connect(path, check_same_thread=False)
        self._sql.executescript(_SCHEMA)
        self._lifetime = lifetime

    def use(self, nonce: str, now: float) -> bool:
        """Records a nonce, and returns whether it was new."""
        try:
            with self._sql:
                self._sql.execute("DELETE FROM nonces WHERE time < ?", (now - self._lifetime,))
                return self._sql.execute("INSERT OR IGNORE INTO nonces VALUES (?, ?)", (nonce, now)).rowcount == 1
        except sqlite3.OperationalError as error:
            raise Unreachable(f"the aggregator's disk failed: {error}") from None
