"""Why hosted nodes abstain. Each cause is logged once, and a task that no node can train ends the run."""

import logging
import traceback
from typing import Self

from fedledger.aggregator.halting import AggregatorHalted
from fedledger.errors import Failure, TaskFault
from fedledger.protocol.abstention import Cause, cause_of
from fedledger.protocol.document import Document

log = logging.getLogger(__name__)


class Reply(Document):
    """A worker's word on a turn. `abstain_reason` is why the node abstained or, if `fatal`, why the worker stops.

    A worker that has trained on a GPU tells how many `workers_fit` on the cards.
    """

    abstain_reason: str | None = None
    cause: Cause = Cause.OTHER
    trace: str | None = None
    fatal: bool = False
    workers_fit: int | None = None

    @classmethod
    def of(cls, abstain_reason: BaseException | None, fatal: bool = False) -> Self:
        """The reply for a turn that ended with this error, or with none."""
        trace = None
        if isinstance(abstain_reason, TaskFault):
            trace = "".join(traceback.format_exception(abstain_reason.__cause__))
        cause = cause_of(abstain_reason) if isinstance(abstain_reason, Failure) else Cause.OTHER
        return cls(abstain_reason=abstain_reason and str(abstain_reason), cause=cause, trace=trace, fatal=fatal)

    def require_alive(self) -> None:
        """Raises if the worker cannot go on."""
        if self.fatal:
            raise Failure(f"a worker could not go on: {self.abstain_reason}\n{self.trace or ''}".strip())


class AbstentionLog:
    """Hears the hosted nodes' replies. One user is every party here, so it logs each error in full."""

    def __init__(self, nodes: int, trained: bool) -> None:
        self._enough = min(nodes, 10)
        self._trained = trained
        self._heard: set[tuple[int, str]] = set()
        self._traces: set[str] = set()

    def hear(self, round: int, node: int, reply: Reply) -> None:
        """Notes a turn's reply, and logs an abstention that is new for its node."""
        reply.require_alive()
        if reply.abstain_reason is None:
            self._trained = True
        elif (node, reply.abstain_reason) not in self._heard:
            trace = "" if reply.trace is None or reply.trace in self._traces else f"\n{reply.trace}"
            log.warning("round %d: node %d abstains: %s%s", round, node, reply.abstain_reason, trace)
            self._heard.add((node, reply.abstain_reason))
            self._traces.add(reply.trace or "")

    def require_training(self) -> None:
        """Halts the run if many nodes have abstained and none has ever trained."""
        if not self._trained and len({node for node, _ in self._heard}) >= self._enough:
            raise AggregatorHalted("no node could train", f"node {min(self._heard)[0]}: {min(self._heard)[1]}")
