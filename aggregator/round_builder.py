"""Computes a closed round, writes its files, and prepares the transaction that finalises it."""

from eth_account.signers.local import LocalAccount

from fedledger.aggregator.abstentions import count_abstentions
from fedledger.aggregator.halting import AggregatorHalted
from fedledger.aggregator.round_computation import RoundComputation, RoundSubmissions, restored
from fedledger.aggregator.secure_aggregation import SecureAggregation
from fedledger.contracts import polls
from fedledger.contracts.abi_types import Outcome, SealedEvidence
from fedledger.contracts.indexer import RoundState
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.crypto.seeds import RoundSeeds, derive
from fedledger.kernels.model_step import next_model
from fedledger.protocol.document import NO_HASH, Document, from_hex, sha256, to_hex
from fedledger.protocol.layout import Weights
from fedledger.protocol.model_file import encode_weights, model_hash, read_weights
from fedledger.protocol.round_record import Entry, Evidence, PrivateRoundRecord, RoundRecord, UpdateStatus
from fedledger.protocol.submission import Submission, hidden_updates, metadata_of
from fedledger.storage import store
from fedledger.storage.run_directory import RunDirectory
from fedledger.training.evaluation import Evaluator
from fedledger.training.validation import Validation


class PreparedRound(Document):
    """What `finalise` is given. `inputs` is a hash of all that the round was computed from."""

    inputs: str
    outcome: Outcome
    entries: list[Entry]
    evidence: list[Evidence]


class RoundBuilder:
    """Turns a round's answers into its files in the store and a `PreparedRound`."""

    def __init__(
        self,
        verified_store: VerifiedStore,
        folder: RunDirectory,
        key: LocalAccount,
        evaluator: Evaluator,
        validation: Validation | None,
    ) -> None:
        self._verified_store = verified_store
        self._folder = folder
        self._key = key
        self._evaluator = evaluator
        self._validation = validation

    def prepared(
        self,
        step: RoundComputation,
        round: RoundState,
        on_chain: dict[int, bytes],
        submissions: dict[int, Submission],
        seeds: RoundSeeds,
        hiding: SecureAggregation,
    ) -> PreparedRound:
        """Computes a round once for the same inputs, even across a restart.

        A transaction that a killed process sent may still be mined, and the files that it names must then be there.
        """
        commitments = on_chain | {node: submission.root for node, submission in submissions.items()}
        inputs = sha256(repr((round.opening_hash, sorted(commitments.items()), sorted(submissions))).encode())
        path = self._folder.private / "prepared-round.json"
        earlier = PreparedRound.decode(path.read_bytes()) if path.is_file() else None
        if earlier and earlier.inputs == inputs:
            return earlier
        path.unlink(missing_ok=True)
        total, transcript = hiding.reveal(round, submissions)
        hidden_senders = frozenset(hidden_updates(submissions))
        round_submissions = RoundSubmissions(
            len(round.selected), commitments, frozenset(submissions), hidden_senders, total, metadata_of(submissions)
        )
        outcome, entries, evidence = self._compute(step, round, submissions, round_submissions, seeds, transcript)
        prepared = PreparedRound(inputs=inputs, outcome=outcome, entries=entries, evidence=evidence)
        self._folder.write(path, prepared.encode())
        return prepared

    def state_after(self, round: int) -> Weights:
        """What the screens, the rule and the optimiser carried out of a round."""
        return read_weights(self._folder.state(round)) if round else {}

    def _compute(
        self,
        step: RoundComputation,
        round: RoundState,
        submissions: dict[int, Submission],
        round_submissions: RoundSubmissions,
        seeds: RoundSeeds,
        transcript: Weights,
    ) -> tuple[Outcome, list[Entry], list[Evidence]]:
        """Runs the screens and the rule, and writes the round's files over any from an earlier attempt."""
        verified_store, agreement, number = self._verified_store, self._verified_store.agreement, round.number
        updates, state = verified_store.updates(submissions), self.state_after(round.parent)
        view = step.view(number, updates, verified_store, self._validation, seeds)
        screening = step.judge(view, state)
        findings = screening.findings | transcript
        view = step.masked(view, findings)
        recipe = step.recipe(view.updates, round_submissions, screening.measurements)
        aggregate, carried = step.combined(view, round_submissions, recipe, from_hex(seeds.noise), state)
        entries, evidence = step.entries(updates, round_submissions, recipe), step.evidence(screening.measurements)
        abstentions, counts = count_abstentions(agreement, verified_store, number, entries, updates.nodes, state)
        reports = step.reports(round_submissions, entries)
        weights = restored(verified_store, number, reports) or next_model(view.model, aggregate)
        epsilon = self._epsilon(number, entries)

        self._folder.write(self._folder.state(number), encode_weights(screening.state | carried | counts))
        self._folder.store.remove(store.round_file(number, store.FINDINGS))
        private_record = PrivateRoundRecord(
            salt=to_hex(derive(from_hex(seeds.screens), "salt")),
            measurements=screening.measurements,
            recipe=recipe,
            findings_file=self._store(number, store.FINDINGS, encode_weights(findings)) if findings else None,
            abstentions=abstentions,
        )
        record = RoundRecord(
            round=number,
            model_file=self._store(number, store.MODEL, encode_weights(weights)),
            aggregate_file=self._store(number, store.AGGREGATE, aggregate.encode()),
            workings_file=self._store(number, store.WORKINGS, private_record.encode()),
            metrics=self._evaluator.metrics(weights),
            starting_metrics={} if round.parent else self._evaluator.metrics(verified_store.model(0)),
            reports=reports,
            poll=polls.post(verified_store.ledger, self._key, number, round_submissions.notes)
            if reports.votes
            else None,
        )
        private = agreement.mechanism is not None
        outcome = Outcome(
            round=number,
            kernel=step.kernel(recipe),
            parameter=recipe.parameter,
            epsilon=epsilon,
            aggregate_root=aggregate.root,
            model_hash=model_hash(agreement.layout, weights),
            record_hash=self._store(number, store.RECORD, record.encode()),
            evidence_root=SealedEvidence(number, private_record.salt, evidence, abstentions).root
            if private
            else NO_HASH,
        )
        return outcome, entries, [] if private else evidence

    def _store(self, round: int, name: str, data: bytes) -> str:
        """Writes one of a round's files, and returns its hash."""
        self._folder.store.write(store.round_file(round, name), data)
        return sha256(data)

    def _epsilon(self, round: int, entries: list[Entry]) -> int:
        spent = self._verified_store.spent(
            round, {entry.node for entry in entries if entry.part is UpdateStatus.INCLUDED}
        )
        budget = self._verified_store.ledger.federation.terms.epsilon
        # This machine may round the budget's last millionth the other way than the owner's did.
        if spent > budget + 1:
            raise AggregatorHalted(f"round {round} would spend more than the privacy budget, so it is not published")
        return min(spent, budget)
