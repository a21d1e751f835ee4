"""A node's answer to a round. `run` and `fedledger node` share this, and differ in how the answer travels."""

from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path

from eth_account.signers.local import LocalAccount

from fedledger.abstention import Abstention, Cause, cause_of
from fedledger.accounting import Allowance
from fedledger.answer import Answer
from fedledger.contracts.archive import Archive
from fedledger.document import to_hex
from fedledger.errors import Corrupted, Denied, Failure, Unreachable
from fedledger.learning.task import Task
from fedledger.learning.training import Trainer
from fedledger.node.hiding import hider_for
from fedledger.node.outbox import Outbox
from fedledger.node.voting import Voter
from fedledger.notes import Notes, Vote
from fedledger.review import review_of
from fedledger.store import NotStored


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
        self._allowance = Allowance.for_terms(task.terms)
        self._trainer = trainer or Trainer(task, archive.agreement.layout, archive.frozen)
        self._voter = (review := review_of(task.terms)) and Voter(review, archive, self._trainer)

    def answer(self, key: LocalAccount, index: int, data: Path | None, round: int) -> Turn:
        """Trains and signs, or abstains. A round that was answered before gets the same answer."""
        kept = self._outbox.kept(key, index, round)
        if kept:
            return Turn(kept)
        weights = self._archive.model(self._archive.parent(round))
        hider = hider_for(self._archive, self._outbox, key, index, round)
        try:
            spent = self._spent(index, round)
            update, notes = self._trainer.turn(index, data, round, weights, self._archive.features())
            if self._allowance:
                self._outbox.spend(index, spent + 1)
            if self._voter and (poisoned := self._voter.poisoned(index, data, round)) is not None:
                signature = self._archive.trail.federation.domain.vote(round, poisoned).sign(key)
                vote = Vote(poisoned=poisoned, signature=to_hex(signature))
                notes = (notes or Notes()).model_copy(update={"vote": vote})
            content = hider.hide(self._archive.grid(round).encode(update)) if hider else update
        except (Unreachable, Denied, NotStored, Corrupted):
            # A file that did not arrive is no reason to abstain: the turn is taken again.
            raise
        except Failure as excuse:
            return Turn(self.abstain(key, index, round, cause_of(excuse)), excuse)
        return Turn(self._outbox.sign(key, index, round, content, notes))

    def abstain(self, key: LocalAccount, index: int, round: int, cause: Cause) -> Answer:
        """Signs an abstention. A cause depends on the site's data, so under privacy or hiding it stays at the site."""
        if self._archive.agreement.terms.guarded:
            self._outbox.note_abstention(index, round, cause)
            return self._outbox.sign(key, index, round, None)
        return self._outbox.sign(key, index, round, cause)

    def _spent(self, index: int, round: int) -> int:
        """The turns that a node has used. Its own count is written before an update leaves it. That file may be lost
        or old, so every earlier round that selected the node counts too, whatever became of it."""
        if self._allowance is None:
            return 0
        spent = max(self._outbox.spent(index), bisect_left(self._archive.trail.nodes[index].selections, round))
        if spent >= self._allowance.turns:
            raise Abstention(Cause.BUDGET_SPENT)
        return spent
