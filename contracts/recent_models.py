"""The last few models that a party has checked, so that each is read and hashed once."""

import threading
from collections import OrderedDict
from collections.abc import Callable

from fedledger.protocol.layout import Weights


class RecentModels:
    """Holds up to `capacity` models, each under its round and its hash."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._held: OrderedDict[tuple[int, str], Weights] = OrderedDict()
        self._lock = threading.RLock()

    def get(self, round: int, model_hash: str, read: Callable[[], Weights]) -> Weights:
        """Returns a model, and calls `read` for it unless it is held. The oldest is let go before the reading."""
        key = round, model_hash
        with self._lock:
            if key not in self._held:
                while len(self._held) >= self._capacity:
                    self._held.popitem(last=False)
                self._held[key] = read()
            self._held.move_to_end(key)
            return self._held[key]
