"""The chain's state and event index in SQLite, so that a restart replays only the journal's tail."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from itertools import zip_longest
from pathlib import Path
from typing import Any, Self

from eth.db.backends.base import BaseDB

_SCHEMA = """
CREATE TABLE IF NOT EXISTS state (key BLOB PRIMARY KEY, value BLOB);
CREATE TABLE IF NOT EXISTS receipts (hash TEXT PRIMARY KEY, receipt TEXT);
CREATE TABLE IF NOT EXISTS logs (block INTEGER, address TEXT, t0 TEXT, t1 TEXT, t2 TEXT, t3 TEXT, log TEXT);
CREATE INDEX IF NOT EXISTS logs_by_block ON logs (block);
CREATE INDEX IF NOT EXISTS logs_by_event ON logs (t0, block);
"""
# All that a query's answer can depend on. The integrity check holds SQLite's own indexes to their tables.
_CONTENTS = {
    "tables": "SELECT type, name, sql FROM sqlite_master ORDER BY name",
    "indexes": "PRAGMA integrity_check",
    "events": "SELECT * FROM logs ORDER BY rowid",
    "receipts": "SELECT * FROM receipts ORDER BY hash",
    "state": "SELECT * FROM state ORDER BY key",
}


class Snapshot(BaseDB):
    """py-evm's key-value database, with tables of receipts and logs beside it."""

    def __init__(self, path: Path | None = None) -> None:
        """Without a path it lives in memory."""
        self._sql = sqlite3.connect(path or ":memory:", check_same_thread=False)
        self._memory: sqlite3.Connection | None = None
        # A power cut may lose the last commits, which the journal then supplies.
        self._sql.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;" + _SCHEMA)

    @classmethod
    def view_of(cls, path: Path) -> Self:
        """The file as it stands now, read in place. A first write moves it to memory, and leaves the file alone."""
        view = cls()
        if path.is_file():
            view._memory, view._sql = view._sql, sqlite3.connect(path, check_same_thread=False)
            view._sql.execute("BEGIN")
        return view

    @property
    def empty(self) -> bool:
        """Whether it holds no state yet."""
        return self._sql.execute("SELECT 1 FROM state LIMIT 1").fetchone() is None

    def __getitem__(self, key: bytes) -> bytes:
        row = self._sql.execute("SELECT value FROM state WHERE key = ?", (key,)).fetchone()
        if row is None:
            raise KeyError(key)
        value: bytes = row[0]
        return value

    def __setitem__(self, key: bytes, value: bytes) -> None:
        self._writing().execute("REPLACE INTO state VALUES (?, ?)", (key, value))

    def __delitem__(self, key: bytes) -> None:
        self._writing().execute("DELETE FROM state WHERE key = ?", (key,))

    def index(self, receipt: dict[str, Any]) -> None:
        """Stores a receipt and its logs."""
        self._writing().execute("INSERT INTO receipts VALUES (?, ?)", (receipt["transactionHash"], json.dumps(receipt)))
        block = int(receipt["blockNumber"], 16)
        self._sql.executemany(
            "INSERT INTO logs VALUES (?, ?, ?, ?, ?, ?, ?)",
            [(block, log["address"], *(log["topics"] + [None] * 4)[:4], json.dumps(log)) for log in receipt["logs"]],
        )

    def receipt(self, transaction: str) -> Any:
        """A transaction's receipt, or None."""
        row = self._sql.execute("SELECT receipt FROM receipts WHERE hash = ?", (transaction.lower(),)).fetchone()
        return row and json.loads(row[0])

    def logs(self, first: int, last: int, wanted: Sequence[list[str] | str | None]) -> list[Any]:
        """The logs in these blocks. `wanted` holds the address and then each topic: a value, a list or None."""
        query, values = "SELECT log FROM logs WHERE block BETWEEN ? AND ?", list[object]((first, last))
        for column, choices in zip(("address", "t0", "t1", "t2", "t3"), wanted, strict=False):
            if choices:
                listed = [choices] if isinstance(choices, str) else choices
                query += f" AND {column} IN ({', '.join('?' * len(listed))})"
                values += [choice.lower() for choice in listed]
        return [json.loads(log) for (log,) in self._sql.execute(query + " ORDER BY rowid", values)]

    def difference(self, other: "Snapshot") -> str | None:
        """Names the first part in which two snapshots differ, or returns None if they answer every query alike."""
        for part, query in _CONTENTS.items():
            rows = zip_longest(self._sql.execute(query), other._sql.execute(query))
            if any(own != theirs for own, theirs in rows):
                return part
        return None

    def commit(self) -> None:
        """Keeps what has been written."""
        # A view's transaction is what keeps it still.
        if self._memory is None:
            self._sql.commit()

    def rollback(self) -> None:
        """Drops what has been written since the last commit."""
        self._sql.rollback()

    def close(self) -> None:
        """Closes the database."""
        self._sql.close()

    def _writing(self) -> sqlite3.Connection:
        if self._memory is not None:
            with closing(self._sql) as file:
                file.backup(self._memory)
            self._sql, self._memory = self._memory, None
        return self._sql
