"""The last few models that a party has checked, so that each is read and hashed once."""

import gc
import threading
from collections import OrderedDict, deque
from collections.abc import Callable

from fedledger.protocol.layout import Weights

# As far back as the default screens look.
_MOST_MODELS = 6
_SMALL_MODEL_VALUES = 2**22
# Beside reading a model of this size, a garbage collection takes little time.
_HUGE_MODEL_VALUES = 2**24


class RecentModels:
    """Holds models under their round and their hash.

    Of a large model it holds one at first, which is all that a node needs. Whenever its party comes back for one that
    has just been let go, as a screen that looks back does, it holds one more from then on.
    """

    def __init__(self, values: int) -> None:
        self._capacity = _MOST_MODELS if values <= _SMALL_MODEL_VALUES else 1
        self._huge = values >= _HUGE_MODEL_VALUES
        self._held: OrderedDict[tuple[int, str], Weights] = OrderedDict()
        self._let_go: deque[tuple[int, str]] = deque(maxlen=_MOST_MODELS - 1)
        self._lock = threading.RLock()

    def get(self, round: int, model_hash: str, read: Callable[[], Weights]) -> Weights:
        """Returns a model, and calls `read` for it unless it is held. The oldest is let go before the reading."""
        key = round, model_hash
        with self._lock:
            if key not in self._held:
                if key in self._let_go:
                    self._let_go.remove(key)
                    self._capacity = min(self._capacity + 1, _MOST_MODELS)
                while len(self._held) >= self._capacity:
                    self._let_go.append(self._held.popitem(last=False)[0])
                if self._huge:
                    # A library's caught exception can keep a whole stack, and an old model in it, in a cycle.
                    gc.collect()
                self._held[key] = read()
            self._held.move_to_end(key)
            return self._held[key]
