"""Computes a closed round, writes its files, and prepares the transaction that finalises it."""

from eth_account.signers.local import LocalAccount

from fedledger import store
from fedledger.aggregator.abstentions import count_abstentions
from fedledger.aggregator.halting import GaveUp
from fedledger.aggregator.hiding import Hiding
from fedledger.aggregator.step import Attendance, Step, restored
from fedledger.answer import Answer, hidden_updates, notes_of
from fedledger.contracts import polls
from fedledger.contracts.archive import Archive
from fedledger.contracts.folding import RoundTrail
from fedledger.contracts.values import Outcome, SealedEvidence
from fedledger.document import NO_HASH, Document, from_hex, sha256, to_hex
from fedledger.exact.step import next_model
from fedledger.folder import Folder
from fedledger.layout import Weights
from fedledger.learning.evaluation import Evaluator
from fedledger.learning.validation import Validation
from fedledger.model import encode_weights, model_hash, read_weights
from fedledger.record import Entry, Evidence, Part, RoundRecord, Workings
from fedledger.seeds import RoundSeeds, derive


class PreparedRound(Document):
    """What `finalise` is given. `inputs` is a hash of all that the round was computed from."""

    inputs: str
    outcome: Outcome
    entries: list[Entry]
    evidence: list[Evidence]


class RoundBuilder:
    """Turns a round's answers into its files in the store and a `PreparedRound`."""

    def __init__(
        self, archive: Archive, folder: Folder, key: LocalAccount, evaluator: Evaluator, validation: Validation | None
    ) -> None:
        self._archive = archive
        self._folder = folder
        self._key = key
        self._evaluator = evaluator
        self._validation = validation

    def prepared(
        self,
        step: Step,
        round: RoundTrail,
        on_chain: dict[int, bytes],
        answers: dict[int, Answer],
        seeds: RoundSeeds,
        hiding: Hiding,
    ) -> PreparedRound:
        """Computes a round once for the same inputs, even across a restart.

        A transaction that a killed process sent may still be mined, and the files that it names must then be there.
        """
        commitments = on_chain | {node: answer.root for node, answer in answers.items()}
        inputs = sha256(repr((round.opening_hash, sorted(commitments.items()), sorted(answers))).encode())
        path = self._folder.private / "prepared-round.json"
        earlier = PreparedRound.decode(path.read_bytes()) if path.is_file() else None
        if earlier and earlier.inputs == inputs:
            return earlier
        path.unlink(missing_ok=True)
        total, transcript = hiding.reveal(round, answers)
        concealed = frozenset(hidden_updates(answers))
        attendance = Attendance(
            len(round.selected), commitments, frozenset(answers), concealed, total, notes_of(answers)
        )
        outcome, entries, evidence = self._compute(step, round, answers, attendance, seeds, transcript)
        prepared = PreparedRound(inputs=inputs, outcome=outcome, entries=entries, evidence=evidence)
        self._folder.write(path, prepared.encode())
        return prepared

    def state_after(self, round: int) -> Weights:
        """What the screens, the rule and the optimiser carried out of a round."""
        return read_weights(self._folder.state(round)) if round else {}

    def _compute(
        self,
        step: Step,
        round: RoundTrail,
        answers: dict[int, Answer],
        attendance: Attendance,
        seeds: RoundSeeds,
        transcript: Weights,
    ) -> tuple[Outcome, list[Entry], list[Evidence]]:
        """Runs the screens and the rule, and writes the round's files over any from an earlier attempt."""
        archive, agreement, number = self._archive, self._archive.agreement, round.number
        updates, state = archive.updates(answers), self.state_after(round.parent)
        view = step.view(number, updates, archive, self._validation, seeds)
        judgement = step.judge(view, state)
        findings = judgement.findings | transcript
        view = step.masked(view, findings)
        recipe = step.recipe(view.updates, attendance, judgement.measurements)
        aggregate, carried = step.combined(view, attendance, recipe, from_hex(seeds.noise), state)
        entries, evidence = step.entries(updates, attendance, recipe), step.evidence(judgement.measurements)
        abstentions, counts = count_abstentions(agreement, archive, number, entries, updates.nodes, state)
        reports = step.reports(attendance, entries)
        weights = restored(archive, number, reports) or next_model(view.model, aggregate)
        epsilon = self._epsilon(number, entries)

        self._folder.write(self._folder.state(number), encode_weights(judgement.state | carried | counts))
        self._folder.store.remove(store.round_file(number, store.FINDINGS))
        workings = Workings(
            salt=to_hex(derive(from_hex(seeds.screens), "salt")),
            measurements=judgement.measurements,
            recipe=recipe,
            findings_file=self._store(number, store.FINDINGS, encode_weights(findings)) if findings else None,
            abstentions=abstentions,
        )
        record = RoundRecord(
            round=number,
            model_file=self._store(number, store.MODEL, encode_weights(weights)),
            aggregate_file=self._store(number, store.AGGREGATE, aggregate.encode()),
            workings_file=self._store(number, store.WORKINGS, workings.encode()),
            metrics=self._evaluator.metrics(weights),
            starting_metrics={} if round.parent else self._evaluator.metrics(archive.model(0)),
            reports=reports,
            poll=polls.post(archive.trail, self._key, number, attendance.notes) if reports.votes else None,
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
            evidence_root=SealedEvidence(number, workings.salt, evidence, abstentions).root if private else NO_HASH,
        )
        return outcome, entries, [] if private else evidence

    def _store(self, round: int, name: str, data: bytes) -> str:
        """Writes one of a round's files, and returns its hash."""
        self._folder.store.write(store.round_file(round, name), data)
        return sha256(data)

    def _epsilon(self, round: int, entries: list[Entry]) -> int:
        spent = self._archive.spent(round, {entry.node for entry in entries if entry.part is Part.INCLUDED})
        budget = self._archive.trail.federation.terms.epsilon
        # This machine may round the budget's last millionth the other way than the owner's did.
        if spent > budget + 1:
            raise GaveUp(f"round {round} would spend more than the privacy budget, so it is not published")
        return min(spent, budget)
