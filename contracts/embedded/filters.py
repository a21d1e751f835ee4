"""Polled filters, by which ethers, viem and web3.py follow the embedded chain."""

import secrets
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from fedledger.contracts.embedded.chain import Refused

# Filters live in memory. Beyond this many, the one that was polled longest ago is dropped.
MAX_FILTERS = 1000

# Gives what a filter matches in these blocks, both included.
Matches = Callable[[int, int], list[Any]]


@dataclass
class _Filter:
    matches: Matches
    reported_through: int
    of_logs: bool


class Filters:
    """The installed filters. `height` gives the latest block's number, and callers hold the chain's lock."""

    def __init__(self, height: Callable[[], int]) -> None:
        self._height = height
        self._installed: OrderedDict[str, _Filter] = OrderedDict()

    def install(self, matches: Matches, of_logs: bool = False) -> str:
        """Installs a filter on the blocks to come, and returns its id, which no other client can guess."""
        if len(self._installed) == MAX_FILTERS:
            self._installed.popitem(last=False)
        identifier = hex(2**127 + secrets.randbits(127))
        self._installed[identifier] = _Filter(matches, self._height(), of_logs)
        return identifier

    def changes(self, identifier: str) -> list[Any]:
        """What a filter has matched since it was last polled."""
        polled, height = self._find(identifier), self._height()
        found = polled.matches(polled.reported_through + 1, height)
        polled.reported_through = height
        return found

    def logs(self, identifier: str) -> list[Any]:
        """Every log that a log filter matches, old or new."""
        polled = self._find(identifier)
        if not polled.of_logs:
            raise Refused("filter not found")
        return polled.matches(0, self._height())

    def uninstall(self, identifier: str) -> bool:
        """Removes a filter, and returns whether there was one."""
        return self._installed.pop(identifier, None) is not None

    def _find(self, identifier: str) -> _Filter:
        if identifier not in self._installed:
            # geth's words, on which clients install the filter again.
            raise Refused("filter not found")
        self._installed.move_to_end(identifier)
        return self._installed[identifier]
