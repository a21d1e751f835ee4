"""Computes a closed round, writes its files, and prepares the transaction that finalises it."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from eth_account.signers.local import LocalAccount

from fedledger.aggregator.halting import AggregatorHalted
from fedledger.aggregator.round import RoundResult, compute_round
from fedledger.aggregator.round_computation import RoundComputation
from fedledger.algorithms.algorithm import ModelEvaluator
from fedledger.contracts import polls
from fedledger.contracts.abi_types import Outcome, SealedEvidence
from fedledger.contracts.indexer import RoundState
from fedledger.contracts.privacy_spending import epsilon_spent
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.crypto.seeds import RoundSeeds, derive
from fedledger.protocol.channel import RecordedChannel
from fedledger.protocol.document import NO_HASH, Document, from_hex, sha256, to_hex
from fedledger.protocol.layout import Weights
from fedledger.protocol.model_file import encode_weights, model_hash, read_weights
from fedledger.protocol.round_context import RoundContext
from fedledger.protocol.round_record import Entry, Evidence, PrivateRoundRecord, RoundRecord
from fedledger.protocol.submission import Submission
from fedledger.protocol.update import Updates
from fedledger.secure_aggregation.fixed_point import OpenedSum
from fedledger.storage import store
from fedledger.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from fedledger.training.validation import Validation


class PreparedRound(Document):
    """What `finalise` is given. `inputs` is a hash of all that the round was computed from."""

    inputs: str
    outcome: Outcome
    entries: list[Entry]
    evidence: list[Evidence]


@dataclass(frozen=True)
class RoundTools:
    """What the aggregator builds from one agreement and its own copy of the project."""

    computation: RoundComputation
    evaluator: ModelEvaluator
    validation: "Validation | None"
    validation_evaluator: ModelEvaluator | None = None


@dataclass(frozen=True)
class _LiveInputs:
    """The inputs of a round that the aggregator has just closed."""

    context: RoundContext
    history: VerifiedStore
    commitments: dict[int, bytes]
    submissions: dict[int, Submission]
    total: OpenedSum | None
    transcript: Weights
    seeds: RoundSeeds
    validation: "Validation | None"
    earlier_state: Weights

    @cached_property
    def updates(self) -> Updates:
        return self.history.updates(self.submissions)

    def epsilon(self, included: Collection[int]) -> int:
        return epsilon_spent(self.history.ledger, self.context.agreement, self.context.number, included)


class RoundBuilder:
    """Turns a round's submissions into its files in the store and a `PreparedRound`."""

    def __init__(self, verified_store: VerifiedStore, folder: RunDirectory, key: LocalAccount) -> None:
        self._verified_store = verified_store
        self._folder = folder
        self._key = key

    def prepared(
        self,
        tools: RoundTools,
        round: RoundState,
        on_chain: dict[int, bytes],
        submissions: dict[int, Submission],
        seeds: RoundSeeds,
        channel: RecordedChannel,
    ) -> PreparedRound:
        """Computes a round once for the same inputs, even across a restart.

        A transaction that a killed process sent may still be mined, and the files that it names must then be there.
        """
        commitments = on_chain | {node: submission.root for node, submission in submissions.items()}
        digest = sha256(repr((round.opening_hash, sorted(commitments.items()), sorted(submissions))).encode())
        path = self._folder.private / "prepared-round.json"
        earlier = PreparedRound.decode(path.read_bytes()) if path.is_file() else None
        if earlier and earlier.inputs == digest:
            return earlier
        path.unlink(missing_ok=True)
        context = self._verified_store.context(round.number)
        total, transcript = tools.computation.scheme.collect(context, submissions, channel)
        inputs = _LiveInputs(
            context=context,
            history=self._verified_store,
            commitments=commitments,
            submissions=submissions,
            total=total,
            transcript=transcript,
            seeds=seeds,
            validation=tools.validation,
            earlier_state=self._verified_store.state_for(round.number, self.state_after(round.parent)),
        )
        prepared = self._publish(compute_round(tools.computation, inputs), round, tools, digest)
        self._folder.write(path, prepared.encode())
        return prepared

    def state_after(self, round: int) -> Weights:
        """Returns what the screens, the rule and the optimiser carried out of a round."""
        return read_weights(self._folder.state(round)) if round else {}

    def _publish(self, result: RoundResult, round: RoundState, tools: RoundTools, digest: str) -> PreparedRound:
        """Writes a round's files over any from an earlier attempt."""
        verified_store, number = self._verified_store, round.number
        model, findings, epsilon = result.model, result.findings, self._within_budget(number, result.epsilon)

        self._folder.write(self._folder.state(number), encode_weights(result.next_state()))
        self._folder.store.remove(store.round_file(number, store.FINDINGS))
        private_record = PrivateRoundRecord(
            salt=to_hex(derive(from_hex(result.inputs.seeds.screens), "salt")),
            measurements=result.measurements,
            recipe=result.plan,
            findings_file=self._store(number, store.FINDINGS, encode_weights(findings)) if findings else None,
            abstentions=result.abstentions,
        )
        record = RoundRecord(
            round=number,
            model_file=self._store(number, store.MODEL, encode_weights(model)),
            aggregate_file=self._store(number, store.AGGREGATE, result.aggregate.encode()),
            workings_file=self._store(number, store.WORKINGS, private_record.encode()),
            metrics=tools.evaluator.metrics(model),
            validation_metrics=tools.validation_evaluator.metrics(model) if tools.validation_evaluator else {},
            starting_metrics={} if round.parent else tools.evaluator.metrics(verified_store.model(0)),
            reports=result.reports,
            poll=self._post_votes(number, result),
        )
        evidence, evidence_root = result.evidence, NO_HASH
        if verified_store.capabilities.conceals_contributions:
            evidence_root = SealedEvidence(number, private_record.salt, evidence, result.abstentions).root
            evidence = []
        outcome = Outcome(
            round=number,
            kernel=result.computation.kernel(result.plan),
            parameter=result.plan.parameter,
            epsilon=epsilon,
            aggregate_root=result.aggregate.root,
            model_hash=model_hash(verified_store.layout, model),
            record_hash=self._store(number, store.RECORD, record.encode()),
            evidence_root=evidence_root,
        )
        verified_store.remember_model(number, outcome.model_hash, model)
        return PreparedRound(inputs=digest, outcome=outcome, entries=result.entries, evidence=evidence)

    def _post_votes(self, round: int, result: RoundResult) -> str | None:
        if not result.reports.votes:
            return None
        return polls.post(self._verified_store.ledger, self._key, round, result.submissions.notes)

    def _store(self, round: int, name: str, data: bytes) -> str:
        """Writes one of a round's files, and returns its hash."""
        self._folder.store.write(store.round_file(round, name), data)
        return sha256(data)

    def _within_budget(self, round: int, spent: int) -> int:
        budget = self._verified_store.ledger.federation.terms.epsilon
        # This machine may round the budget's last millionth the other way than the owner's did.
        if spent > budget + 1:
            raise AggregatorHalted(f"round {round} would spend more than the privacy budget, so it is not published")
        return min(spent, budget)
