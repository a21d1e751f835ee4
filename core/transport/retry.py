"""Waiting: for a server, so that parties may start in any order, and for news."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from fedledger.errors import Unreachable

log = logging.getLogger(__name__)

Result = TypeVar("Result")


class Poller:
    """The pauses of a polling loop, which grow while nothing changes.

    A pause is a tenth of the time since the last news, within the two limits, so a wait ends at most a tenth late.
    """

    def __init__(self, shortest: float = 0.1, longest: float = 15.0) -> None:
        self._shortest = shortest
        self._longest = longest
        self._state: object = None
        self._news_at = time.monotonic()

    def reset(self) -> None:
        """Notes that there was news, so the next pauses are short."""
        self._news_at = time.monotonic()

    def wait(self, state: object = None) -> None:
        """Sleeps for one pause. A `state` that differs from the last call's is news."""
        if state != self._state:
            self._state = state
            self.reset()
        quiet = time.monotonic() - self._news_at
        time.sleep(min(self._longest, max(self._shortest, quiet / 10)))


def retry_until_reachable(attempt: Callable[[], Result]) -> Result:
    """Calls `attempt` until it no longer raises `Unreachable`, and logs each new cause."""
    poller, said = Poller(shortest=1.0), None
    while True:
        try:
            return attempt()
        except Unreachable as error:
            if str(error) != said:
                said = str(error)
                log.warning("waiting: %s", said)
        poller.wait(said)
