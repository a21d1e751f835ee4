"""A node's answer to a round. `run` and `fedledger node` share this, and differ in how the answer travels."""

from dataclasses import dataclass
from pathlib import Path

from eth_account.signers.local import LocalAccount

from fedledger.answer import Answer
from fedledger.contracts.archive import Archive
from fedledger.errors import Failure
from fedledger.learning.task import Task
from fedledger.learning.training import Trainer
from fedledger.node.outbox import Outbox


@dataclass(frozen=True)
class Turn:
    """`excuse` is why the node abstained just now."""

    answer: Answer
    excuse: Failure | None = None


class Participant:
    """Answers for any node whose key it is given, from its own copy of the task."""

    def __init__(self, task: Task, archive: Archive, outbox: Outbox, trainer: Trainer | None = None) -> None:
        archive.agreement.require(task.config)
        self._archive = archive
        self._outbox = outbox
        self._trainer = trainer or Trainer(task, archive.agreement.layout, archive.frozen)

    def answer(self, key: LocalAccount, index: int, data: Path | None, round: int) -> Turn:
        if kept := self._outbox.kept(key, index, round):
            return Turn(kept)
        weights = self._archive.model(self._archive.parent(round))
        try:
            return Turn(self._outbox.sign(key, index, round, self._trainer.train(index, data, round, weights)))
        except Failure as excuse:
            return Turn(self._outbox.sign(key, index, round, None), excuse)
