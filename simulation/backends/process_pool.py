"""Hands a round's turns to worker processes, and their answers to the aggregator's inbox."""

import logging
import time
from collections import deque
from multiprocessing import connection
from pathlib import Path
from typing import TYPE_CHECKING

from fedledger.config.schema import Config
from fedledger.contracts.indexer import RoundState
from fedledger.errors import Failure
from fedledger.node.outbox import Outbox
from fedledger.protocol.document import Document
from fedledger.simulation.abstention_log import AbstentionLog, Reply
from fedledger.simulation.backends.fork_server import ForkServer
from fedledger.simulation.keyring import Keyring, account
from fedledger.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from fedledger.aggregator.round_loop import Aggregator

log = logging.getLogger(__name__)

_STARTS = 4


class WorkerInit(Document):
    folder: Path
    url: str


class TrainTask(Document):
    round: int
    node: int


class _Worker:
    """`turns` holds the node that it trains, and perhaps the next, so that it never waits for an order."""

    def __init__(self, fork_server: ForkServer, config: Config, seat: int) -> None:
        child = fork_server.fork("fedledger.simulation.backends.worker_main", str(config.path), str(seat))
        self.pipe, self.tell, self.stop = child.pipe, child.tell, child.stop
        self.ready = False
        self.turns: deque[int] = deque()
        self.started = 0.0


class ProcessPoolBackend:
    def __init__(self, fork_server: ForkServer, config: Config, count: int) -> None:
        self._fork_server = fork_server
        self._config = config
        self._workers = [_Worker(fork_server, config, seat) for seat in range(count)]
        self._failed_starts = 0

    def stop(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def start(self, aggregator: "Aggregator", folder: RunDirectory, url: str) -> None:
        self._aggregator, self._folder, self._briefing = (aggregator, folder, WorkerInit(folder=folder.path, url=url))
        self._abstention_log = AbstentionLog(self._config.terms.nodes, trained=aggregator.ledger.tip > 0)
        for worker in self._workers:
            worker.tell(self._briefing.encode())

    def gather(self, round: RoundState) -> None:
        """Each node gets the whole deadline from the start of its turn, as it would on a machine of its own."""
        waiting = sorted(set(round.selected) - self._aggregator.inbox.submissions(round).keys())
        count = len(self._workers)
        # A node goes to the worker that holds its data already, unless that one is behind.
        self._queues = [deque(node for node in waiting if node % count == seat) for seat in range(count)]
        self._crashed: set[int] = set()
        deadline = self._config.terms.deadline_seconds
        while any(self._queues) or any(worker.turns for worker in self._workers):
            for seat in range(count):
                self._assign(seat, round)
            dues = [worker.started + deadline - time.monotonic() for worker in self._workers if worker.turns]
            heard = connection.wait([worker.pipe for worker in self._workers], min([*dues, 3600]))
            for seat, worker in enumerate(self._workers):
                if worker.pipe in heard:
                    self._hear(seat, round)
                elif worker.turns and time.monotonic() >= worker.started + deadline and not worker.pipe.poll():
                    log.warning("round %d: node %d missed the deadline", round.number, self._replace(seat))
        self._abstention_log.require_training()

    def _assign(self, seat: int, round: RoundState) -> None:
        """The last turns of a round are not promised ahead, so that whoever is free takes them."""
        worker, own = self._workers[seat], self._queues[seat]
        while worker.ready and (len(worker.turns) < min(2, len(own)) or (not worker.turns and any(self._queues))):
            if not worker.turns:
                worker.started = time.monotonic()
            worker.turns.append(own.popleft() if own else max(self._queues, key=len).pop())
            worker.tell(TrainTask(round=round.number, node=worker.turns[-1]).encode())

    def _hear(self, seat: int, round: RoundState) -> None:
        worker = self._workers[seat]
        try:
            reply = Reply.decode(worker.pipe.recv_bytes())
            reply.require_alive()
            submission = worker.pipe.recv_bytes() if worker.turns else None
        except (EOFError, OSError):
            self._recover(seat, round)
            return
        self._failed_starts *= worker.ready
        worker.ready, worker.started = True, time.monotonic()
        if submission is not None:
            node = worker.turns.popleft()
            self._assign(seat, round)
            self._deliver(round, node, submission, reply)

    def _recover(self, seat: int, round: RoundState) -> None:
        """A turn that ends its process is tried once more. Then the node abstains."""
        worker = self._workers[seat]
        self._failed_starts += not worker.ready
        if self._failed_starts >= _STARTS:
            raise Failure("worker processes keep ending as they start; if memory is short, lower --workers")
        if (node := self._replace(seat)) is None:
            return
        if node not in self._crashed:
            self._crashed.add(node)
            self._queues[seat].append(node)
            return
        outbox, key = (
            Outbox.of(self._folder.private, self._aggregator.verified_store),
            account(Keyring.of(self._folder).nodes[node]),
        )
        submission = outbox.kept(key, node, round.number) or outbox.sign(key, node, round.number, None)
        self._deliver(round, node, submission.encode(), Reply(abstain_reason="its turn ended the worker process twice"))

    def _replace(self, seat: int) -> int | None:
        """Gives the node whose turn that cut short."""
        old = self._workers[seat]
        old.stop()
        self._workers[seat] = _Worker(self._fork_server, self._config, seat)
        self._workers[seat].tell(self._briefing.encode())
        node = old.turns.popleft() if old.turns else None
        self._queues[seat].extendleft(old.turns)
        return node

    def _deliver(self, round: RoundState, node: int, submission: bytes, reply: Reply) -> None:
        self._aggregator.inbox.accept(round.number, self._aggregator.ledger.nodes[node], submission)
        self._abstention_log.hear(round.number, node, reply)
