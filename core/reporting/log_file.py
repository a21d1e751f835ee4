"""A copy of this process's log in a file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import RotatingFileHandler
from pathlib import Path

from fedledger.reporting.rows import printable

AGGREGATOR_LOG = "aggregator.log"
NODE_LOG = "node.log"
_MOST_BYTES = 10 * 2**20


class _Printable(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


@contextmanager
def logged_to(path: Path) -> Iterator[None]:
    """Appends fedledger's log to a file, and with it any error that ends the block. One older file is kept."""
    logger = logging.getLogger("fedledger")
    file = RotatingFileHandler(path, maxBytes=_MOST_BYTES, backupCount=1, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(_Printable("%(asctime)s %(levelname)s %(message)s"))
    handlers: list[logging.Handler] = [file]
    # Python prints warnings only while no handler is set, and a caller who set none should still see them.
    if not logger.hasHandlers() and logging.lastResort:
        handlers.append(logging.lastResort)
    for handler in handlers:
        logger.addHandler(handler)
    try:
        yield
    except Exception as error:
        # For the file alone, since whoever catches the error shows it.
        trace = type(error), error, error.__traceback__
        file.handle(logging.LogRecord(logger.name, logging.ERROR, "", 0, "stopped: %s", (error,), trace))
        raise
    finally:
        for handler in handlers:
            logger.removeHandler(handler)
        file.close()
