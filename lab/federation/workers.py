"""Hands a round's turns to worker processes, and their answers to the aggregator's inbox."""

import logging
import os
import subprocess
import sys
import time
from collections import deque
from contextlib import suppress
from multiprocessing import connection
from pathlib import Path
from typing import TYPE_CHECKING, Self

from fedledger.config import Config
from fedledger.contracts.folding import RoundTrail
from fedledger.document import Document
from fedledger.errors import Failure
from fedledger.folder import Folder
from fedledger.lab.federation.excuses import Excuses, Reply
from fedledger.lab.federation.keyring import Keyring, account
from fedledger.node.outbox import Outbox

if TYPE_CHECKING:
    from fedledger.aggregator.loop import Aggregator

log = logging.getLogger(__name__)

_STARTS = 4
WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "PYTHONHASHSEED": "0"}


class Briefing(Document):
    folder: Path
    url: str


class Order(Document):
    round: int
    node: int


class _Worker:
    def __init__(self, config: Config, seat: int) -> None:
        self.pipe, theirs = connection.Pipe()
        # A new interpreter, not a fork: CUDA and the parent's threads survive no fork.
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fedledger.lab.federation.worker", str(theirs.fileno()), str(config.path)],
            stdin=subprocess.PIPE,
            pass_fds=[theirs.fileno()],
            env=os.environ | WORKER_ENVIRONMENT | {"FEDLEDGER_WORKER": str(seat)},
        )
        theirs.close()
        self.ready = False
        self.node: int | None = None
        self.due = 0.0

    def tell(self, message: Document) -> None:
        # A worker that has died shows as such when its reply is read.
        with suppress(ConnectionError):
            self.pipe.send_bytes(message.encode())

    def stop(self) -> None:
        self._process.kill()
        self._process.communicate()
        self.pipe.close()


class Workers:
    """They start at once, so that they import torch while the caller does."""

    def __init__(self, config: Config, count: int) -> None:
        self._config = config
        self._workers = [_Worker(config, seat) for seat in range(count)]
        self._failed_starts = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def brief(self, aggregator: "Aggregator", folder: Folder, url: str) -> None:
        self._aggregator, self._folder, self._briefing = (aggregator, folder, Briefing(folder=folder.path, url=url))
        self._excuses = Excuses(self._config.terms.nodes, trained=aggregator.trail.tip > 0)
        for worker in self._workers:
            worker.tell(self._briefing)

    def gather(self, round: RoundTrail) -> None:
        """Each node gets the whole deadline from the start of its turn, as it would on a machine of its own."""
        waiting = sorted(set(round.selected) - self._aggregator.inbox.answers(round).keys())
        count = len(self._workers)
        # A node goes to the worker that holds its data already, unless that one is behind.
        self._queues = [deque(node for node in waiting if node % count == seat) for seat in range(count)]
        self._crashed: set[int] = set()
        while any(self._queues) or any(worker.node is not None for worker in self._workers):
            for seat in range(count):
                self._assign(seat, round)
            dues = [worker.due - time.monotonic() for worker in self._workers if worker.node is not None]
            heard = connection.wait([worker.pipe for worker in self._workers], min([*dues, 3600]))
            for seat, worker in enumerate(self._workers):
                if worker.pipe in heard:
                    self._hear(seat, round)
                elif worker.node is not None and time.monotonic() >= worker.due and not worker.pipe.poll():
                    log.warning("round %d: node %d missed the deadline", round.number, worker.node)
                    self._replace(seat)
        self._excuses.require_training()

    def _assign(self, seat: int, round: RoundTrail) -> None:
        worker, own = self._workers[seat], self._queues[seat]
        if worker.ready and worker.node is None and any(self._queues):
            worker.node = own.popleft() if own else max(self._queues, key=len).pop()
            worker.due = time.monotonic() + self._config.terms.deadline_seconds
            worker.tell(Order(round=round.number, node=worker.node))

    def _hear(self, seat: int, round: RoundTrail) -> None:
        worker = self._workers[seat]
        node = worker.node
        try:
            reply = Reply.decode(worker.pipe.recv_bytes())
            reply.require_alive()
            answer = b"" if node is None else worker.pipe.recv_bytes()
        except (EOFError, OSError):
            self._recover(seat, round)
            return
        self._failed_starts *= worker.ready
        worker.ready, worker.node = True, None
        if node is not None:
            self._assign(seat, round)
            self._deliver(round, node, answer, reply)

    def _recover(self, seat: int, round: RoundTrail) -> None:
        """A turn that ends its process is tried once more. Then the node abstains."""
        worker = self._workers[seat]
        self._failed_starts += not worker.ready
        if self._failed_starts >= _STARTS:
            raise Failure("worker processes keep ending as they start; if memory is short, lower --workers")
        self._replace(seat)
        if (node := worker.node) is None:
            return
        if node not in self._crashed:
            self._crashed.add(node)
            self._queues[seat].append(node)
            return
        outbox, key = (
            Outbox.of(self._folder.private, self._aggregator.archive),
            account(Keyring.of(self._folder).nodes[node]),
        )
        answer = outbox.kept(key, node, round.number) or outbox.sign(key, node, round.number, None)
        self._deliver(round, node, answer.encode(), Reply(excuse="its turn ended the worker process twice"))

    def _replace(self, seat: int) -> None:
        self._workers[seat].stop()
        self._workers[seat] = _Worker(self._config, seat)
        self._workers[seat].tell(self._briefing)

    def _deliver(self, round: RoundTrail, node: int, answer: bytes, reply: Reply) -> None:
        self._aggregator.inbox.accept(round.number, self._aggregator.trail.nodes[node], answer)
        self._excuses.hear(round.number, node, reply)
