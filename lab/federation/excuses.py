"""Why hosted nodes abstain. Each cause is logged once, and a task that no node can train ends the run."""

import logging
import traceback
from typing import Self

from fedledger.abstention import Cause, cause_of
from fedledger.aggregator.halting import GaveUp
from fedledger.document import Document
from fedledger.errors import Failure, TaskFault

log = logging.getLogger(__name__)


class Reply(Document):
    """`excuse` is why a node abstained or, if `fatal`, why its host cannot go on."""

    excuse: str | None = None
    cause: Cause = Cause.OTHER
    trace: str | None = None
    fatal: bool = False

    @classmethod
    def of(cls, excuse: BaseException | None, fatal: bool = False) -> Self:
        trace = "".join(traceback.format_exception(excuse.__cause__)) if isinstance(excuse, TaskFault) else None
        cause = cause_of(excuse) if isinstance(excuse, Failure) else Cause.OTHER
        return cls(excuse=excuse and str(excuse), cause=cause, trace=trace, fatal=fatal)

    def require_alive(self) -> None:
        if self.fatal:
            raise Failure(f"a worker could not go on: {self.excuse}\n{self.trace or ''}".strip())


class Excuses:
    """Hears the hosted nodes' replies. One user is every party here, so it logs each error in full."""

    def __init__(self, nodes: int, trained: bool) -> None:
        self._enough = min(nodes, 10)
        self._trained = trained
        self._heard: set[tuple[int, str]] = set()
        self._traces: set[str] = set()

    def hear(self, round: int, node: int, reply: Reply) -> None:
        reply.require_alive()
        if reply.excuse is None:
            self._trained = True
        elif (node, reply.excuse) not in self._heard:
            trace = "" if reply.trace is None or reply.trace in self._traces else f"\n{reply.trace}"
            log.warning("round %d: node %d abstains: %s%s", round, node, reply.excuse, trace)
            self._heard.add((node, reply.excuse))
            self._traces.add(reply.trace or "")

    def require_training(self) -> None:
        if not self._trained and len({node for node, _ in self._heard}) >= self._enough:
            raise GaveUp("no node could train", f"node {min(self._heard)[0]}: {min(self._heard)[1]}")
