"""Retries and polling. Every party waits for the others through these, so they may start in any order."""

import logging
import time
from collections.abc import Callable, Iterable
from itertools import count
from typing import TypeVar

from fedledger.errors import Failure, Unreachable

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

    def pause(self, state: object = None) -> float:
        """The length of the next pause. A `state` that differs from the last call's is news."""
        if state != self._state:
            self._state = state
            self.reset()
        quiet = time.monotonic() - self._news_at
        return min(self._longest, max(self._shortest, quiet / 10))

    def wait(self, state: object = None) -> None:
        """Sleeps for one pause."""
        time.sleep(self.pause(state))


def retry(attempt: Callable[[], Result], pauses: Iterable[float], may_pass: Callable[[Failure], bool]) -> Result:
    """Calls `attempt`, and again after each pause for as long as it raises a failure that `may_pass` accepts."""
    remaining = iter(pauses)
    while True:
        try:
            return attempt()
        except Failure as failure:
            pause = next(remaining, None) if may_pass(failure) else None
            if pause is None:
                raise
            log.debug("trying again in %.2f s: %s", pause, failure)
        time.sleep(pause)


def retry_until_reachable(attempt: Callable[[], Result]) -> Result:
    """Calls `attempt` until it no longer raises `Unreachable`, and logs each new cause."""
    poller = Poller(shortest=1.0)
    cause = None

    def is_outage(failure: Failure) -> bool:
        nonlocal cause
        if not isinstance(failure, Unreachable):
            return False
        if str(failure) != cause:
            cause = str(failure)
            log.warning("waiting: %s", cause)
        return True

    return retry(attempt, (poller.pause(cause) for _ in count()), is_outage)
