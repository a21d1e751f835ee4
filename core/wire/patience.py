"""Waiting for a server, so that parties may start in any order."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from fedledger.errors import Unreachable

log = logging.getLogger(__name__)

Result = TypeVar("Result")


def patiently(attempt: Callable[[], Result]) -> Result:
    said = None
    while True:
        try:
            return attempt()
        except Unreachable as error:
            if str(error) != said:
                log.warning("waiting: %s", said := str(error))
        time.sleep(1)
