"""A node's answer to a round. `run` and `fedledger node` share this, and differ in how the answer travels."""

from bisect import bisect_left
from dataclasses import dataclass
from pathlib import Path

from eth_account.signers.local import LocalAccount

from fedledger.contracts.verified_store import VerifiedStore
from fedledger.errors import Corrupted, Denied, Failure, Unreachable
from fedledger.node.outbox import Outbox
from fedledger.node.secure_aggregation import secagg_client_for
from fedledger.node.voting import Voter
from fedledger.privacy.accounting import LocalDpBudget
from fedledger.protocol.abstention import Abstention, Cause, cause_of
from fedledger.protocol.baffle import review_of
from fedledger.protocol.document import to_hex
from fedledger.protocol.node_metadata import NodeMetadata, Vote
from fedledger.protocol.submission import Submission
from fedledger.storage.store import NotStored
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer


@dataclass(frozen=True)
class LocalResult:
    """`abstain_reason` is why the node abstained just now."""

    submission: Submission
    abstain_reason: Failure | None = None


class Participant:
    """Answers for any node whose key it is given, from its own copy of the task."""

    def __init__(
        self, task: Task, verified_store: VerifiedStore, outbox: Outbox, trainer: Trainer | None = None
    ) -> None:
        verified_store.agreement.require(task.config)
        self._verified_store = verified_store
        self._outbox = outbox
        self._allowance = LocalDpBudget.for_terms(task.terms)
        self._trainer = trainer or Trainer(task, verified_store.agreement.layout, verified_store.frozen)
        self._voter = (review := review_of(task.terms)) and Voter(review, verified_store, self._trainer)

    def submission(self, key: LocalAccount, index: int, data: Path | None, round: int) -> LocalResult:
        """Trains and signs, or abstains. A round that was answered before gets the same answer."""
        kept = self._outbox.kept(key, index, round)
        if kept:
            return LocalResult(kept)
        weights = self._verified_store.model(self._verified_store.parent(round))
        secagg_client = secagg_client_for(self._verified_store, self._outbox, key, index, round)
        try:
            spent = self._spent(index, round)
            update, notes = self._trainer.turn(index, data, round, weights, self._verified_store.features())
            if self._allowance:
                self._outbox.spend(index, spent + 1)
            if self._voter and (poisoned := self._voter.poisoned(index, data, round)) is not None:
                signature = self._verified_store.ledger.federation.domain.vote(round, poisoned).sign(key)
                vote = Vote(poisoned=poisoned, signature=to_hex(signature))
                notes = (notes or NodeMetadata()).model_copy(update={"vote": vote})
            content = secagg_client.hide(self._verified_store.grid(round).encode(update)) if secagg_client else update
        except (Unreachable, Denied, NotStored, Corrupted):
            # A file that did not arrive is no reason to abstain: the turn is taken again.
            raise
        except Failure as abstain_reason:
            return LocalResult(self.abstain(key, index, round, cause_of(abstain_reason)), abstain_reason)
        return LocalResult(self._outbox.sign(key, index, round, content, notes))

    def abstain(self, key: LocalAccount, index: int, round: int, cause: Cause) -> Submission:
        """Signs an abstention. A cause depends on the site's data, so under privacy or hiding it stays at the site."""
        if self._verified_store.agreement.terms.forbids_side_information:
            self._outbox.note_abstention(index, round, cause)
            return self._outbox.sign(key, index, round, None)
        return self._outbox.sign(key, index, round, cause)

    def _spent(self, index: int, round: int) -> int:
        """The turns that a node has used. Its own count is written before an update leaves it. That file may be lost
        or old, so every earlier round that selected the node counts too, whatever became of it."""
        if self._allowance is None:
            return 0
        spent = max(self._outbox.spent(index), bisect_left(self._verified_store.ledger.nodes[index].selections, round))
        if spent >= self._allowance.turns:
            raise Abstention(Cause.BUDGET_SPENT)
        return spent
