"""Where parties that only dial out find the aggregator's question to them, and leave their reply."""

import threading

from fedledger.aggregator.inbox import NotWanted
from fedledger.secure_aggregation.stages import SecAggStage

# Three stages come before training, and together leave it half of the round's time.
_SHARE_OF_DEADLINE = 1 / 6


class Mailbox:
    def __init__(self, deadline_seconds: int) -> None:
        self._patience = deadline_seconds * _SHARE_OF_DEADLINE
        self._changed = threading.Condition()
        self._asking = 0, ""
        self._waiting: dict[int, bytes] = {}
        self._replies: dict[int, bytes] = {}

    def ask(self, round: int, stage: SecAggStage, questions: dict[int, bytes]) -> dict[int, bytes]:
        with self._changed:
            self._asking, self._waiting, self._replies = (round, stage), dict(questions), {}
            self._changed.wait_for(lambda: not self._waiting, self._patience)
            self._waiting = {}
            return self._replies

    def question(self, round: int, party: int) -> tuple[str, bytes] | None:
        with self._changed:
            return (
                (self._asking[1], self._waiting[party]) if round == self._asking[0] and party in self._waiting else None
            )

    def require(self, round: int, stage: str, party: int) -> None:
        if (round, stage) != self._asking or party not in self._waiting:
            raise NotWanted(f"round {round} waits for no such reply")

    def take(self, round: int, stage: str, party: int, reply: bytes) -> None:
        with self._changed:
            self.require(round, stage, party)
            self._replies[party] = reply
            del self._waiting[party]
            self._changed.notify()
