"""The round loop. It keeps nothing that it cannot read again from the chain and its folder."""

import logging
import time
from collections.abc import Callable

from eth_account.signers.local import LocalAccount

from fedledger import store
from fedledger.aggregator import space
from fedledger.aggregator.accusing import report_conflicts, reveal_streaks
from fedledger.aggregator.board import Board
from fedledger.aggregator.defence import Defence
from fedledger.aggregator.hiding import Ask, Hiding
from fedledger.aggregator.inbox import Inbox
from fedledger.aggregator.step import Attendance, Judgement, Step, restored
from fedledger.aggregator.tensorboard import Scalars
from fedledger.answer import hidden_updates, notes_of
from fedledger.contracts import polls
from fedledger.contracts.archive import Archive
from fedledger.contracts.federation import Reverted
from fedledger.contracts.folding import RoundTrail
from fedledger.contracts.membership import undo_void_penalties
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Outcome, SealedEvidence, Status
from fedledger.document import NO_HASH, sha256, to_hex
from fedledger.errors import BadInput, Failure, Stalled
from fedledger.exact.aggregate import Aggregate
from fedledger.exact.step import next_model
from fedledger.folder import Deployment, Folder
from fedledger.layout import Weights
from fedledger.learning.evaluation import Evaluator
from fedledger.learning.task import Task
from fedledger.learning.validation import Validation, validation_hash
from fedledger.model import encode_weights, model_hash, read_weights
from fedledger.notebook import Notebook
from fedledger.progress import Progress
from fedledger.record import Entry, Kernel, Part, Recipe, Reports, RoundRecord, Workings
from fedledger.seeds import Secrets, derive

log = logging.getLogger(__name__)

# After this many rounds in a row that change nothing, going on would only use up the agreed rounds.
MAX_SKIPPED = 3
POLL_SECONDS = 0.2
_OVERTAKEN = ("EntriesDifferFromCommitments", "WrongPhase", "NotBonded", "OnlyAggregator")


class Aggregator:
    scalars: Scalars | None = None

    def __init__(self, task: Task, trail: Trail, folder: Folder, key: LocalAccount) -> None:
        trail.require_aggregator(key.address)
        self.task = task
        self.trail = trail
        self.archive = Archive(trail, folder.store)
        self.inbox = Inbox(self.archive, folder, key)
        agreement = self.archive.agreement
        agreement.require(task.config)
        self.board = Board(agreement.terms.deadline_seconds)
        if validation_hash(task) != agreement.validation:
            raise BadInput("validation_dataset() does not give the agreed validation set; restore its data")
        if not trail.rounds and folder.secrets() is None:
            folder.keep_secrets(Secrets.generate())
        if (secrets := folder.secrets()) is None:
            raise BadInput(f"{folder.private} has lost secrets.json; restore it, or ask an auditor for its copy")
        self.secrets = secrets
        self.folder = folder
        self._key = key
        self.step = Step(agreement, Defence.of(agreement.terms, task.config.path.parent))
        self._evaluator = Evaluator(task, self.archive.frozen)
        used = self.step.defence.uses_validation and agreement.validation != NO_HASH
        self._validation = Validation(task, self.archive.model(0) | self.archive.frozen) if used else None

    def post_bond(self) -> None:
        if not self.trail.bonded and not self.trail.finished:
            self.trail.federation.send(self._key, "postBond", value=self.trail.federation.terms.bond)
            self.trail.refresh()

    def run(self, gather: Callable[[RoundTrail], None], progress: Progress, ask: Ask | None = None) -> None:
        """`gather` returns once every selected node's answer is in the inbox, or its deadline has passed.

        `ask` carries the stages of hiding, if the parties do not fetch them from the board.
        """
        trail, skipped = self.trail, 0
        if not trail.rounds:
            space.announce(self.archive.agreement, self.archive.frozen, self.folder)
        hiding = Hiding(self.archive, Notebook(self.folder.private / "stages"), ask or self.board.ask)
        while True:
            trail.refresh()
            if trail.aggregator != self._key.address:
                raise Failure(f"the owner has made {trail.aggregator} the aggregator; hand this folder over to it")
            self._wrap_up()
            progress("Training", len(trail.line), trail.extended_to or self.archive.agreement.terms.rounds)
            if trail.finished:
                return
            if not trail.bonded:
                raise Failure("a round was overturned and the bond is lost; starting again posts a new one")
            if skipped >= MAX_SKIPPED:
                raise Stalled(
                    f"the last {skipped} rounds had no quorum or no usable update; mend the nodes that missed them "
                    "or abstained, then start again to resume"
                )
            seen = trail.block
            try:
                if round := trail.open_round or self._open():
                    hiding.prepare(round)
                    (self.await_answers if self.inbox.closed(round) else gather)(round)
                    seen = trail.block
                    if round is trail.open_round:
                        skipped = skipped + 1 if self._finalise(round, hiding) is Kernel.SKIPPED else 0
            except Reverted as refusal:
                # A late commitment, an overturn or a reorganisation came between reading the chain and writing to it.
                trail.refresh()
                if refusal.error not in _OVERTAKEN or trail.block == seen:
                    raise

    def await_answers(self, round: RoundTrail) -> None:
        """The contract takes a round with answers missing only after its deadline."""
        trail = self.trail
        while round is trail.open_round and len(self.inbox.answers(round)) < len(round.selected):
            if trail.federation.connection.now() >= round.deadline:
                break
            time.sleep(POLL_SECONDS)
            trail.refresh()
        trail.refresh()

    def _open(self) -> RoundTrail | None:
        trail, terms = self.trail, self.archive.agreement.terms
        number, basis = len(trail.rounds) + 1, trail.block
        selected = trail.draw(self.secrets.seed("sampling", number), number, basis, terms.round_size)
        active = min(terms.round_size, sum(node.status is Status.ACTIVE for node in trail.nodes))
        if active < terms.quorum_of(active):
            raise Failure(f"only {active} nodes are active, too few for a quorum; admit more, then start again")
        if len(selected) < terms.quorum_of(active):
            log.warning("the privacy budget is spent after round %d", number - 1)
            trail.federation.send(self._key, "finish")
            return None
        trail.federation.open_round(self._key, number, basis, self.secrets.hashes(number), selected)
        trail.refresh()
        return trail.open_round

    def _finalise(self, round: RoundTrail, hiding: Hiding) -> Kernel:
        number, step, agreement = round.number, self.step, self.archive.agreement
        answers = self.inbox.close(round)
        updates = self.archive.updates(answers)
        direct = dict(round.commitments)
        signed = {node: answer.root for node, answer in answers.items()}
        hidden = hidden_updates(answers)
        total, transcript = hiding.reveal(round, answers)
        attendance = Attendance(
            len(round.selected), direct | signed, frozenset(answers), frozenset(hidden), total, notes_of(answers)
        )
        view = step.view(number, updates, self.archive, self._validation, self.secrets)
        judgement = step.judge(view, state := self._state(round.parent))
        judgement.findings.update(transcript)
        view = step.masked(view, judgement.findings)
        recipe = step.recipe(view.updates, attendance, judgement.measurements)
        aggregate, carried = step.combined(view, attendance, recipe, self.secrets.seed("noise", number), state)
        judgement.state.update(carried)
        entries, evidence = step.entries(updates, attendance, recipe), step.evidence(judgement.measurements)
        reports = step.reports(attendance, entries)
        weights = restored(self.archive, number, reports) or next_model(view.model, aggregate)
        poll = polls.post(self.trail, self._key, number, attendance.notes) if reports.votes else None
        salt = to_hex(derive(self.secrets.seed("screens", number), "salt"))
        private = agreement.mechanism is not None
        outcome = Outcome(
            round=number,
            kernel=step.kernel(recipe),
            parameter=recipe.parameter,
            epsilon=self._epsilon(number, entries),
            aggregate_root=aggregate.root,
            model_hash=model_hash(agreement.layout, weights),
            record_hash=self._write(number, salt, judgement, recipe, aggregate, weights, reports, poll),
            evidence_root=SealedEvidence(number, salt, evidence).root if private else NO_HASH,
        )
        relayed = [answers[node].signature for node in sorted(answers.keys() - direct.keys())]
        self.trail.federation.finalise(self._key, outcome, entries, relayed, [] if private else evidence)
        return recipe.kernel

    def _epsilon(self, round: int, entries: list[Entry]) -> int:
        spent = self.archive.spent(round, {entry.node for entry in entries if entry.part is Part.INCLUDED})
        # This machine may round the budget's last millionth the other way than the owner's did.
        return min(spent, self.trail.federation.terms.epsilon)

    def _write(
        self,
        round: int,
        salt: str,
        judgement: Judgement,
        recipe: Recipe,
        aggregate: Aggregate,
        weights: Weights,
        reports: Reports,
        poll: str | None,
    ) -> str:
        """Writes a round's files over any from an earlier attempt, and gives the record's hash."""

        def write(name: str, data: bytes) -> str:
            self.folder.store.write(store.round_file(round, name), data)
            return sha256(data)

        self.folder.write(self.folder.state(round), encode_weights(judgement.state))
        self.folder.store.remove(store.round_file(round, store.FINDINGS))
        findings = write(store.FINDINGS, encode_weights(judgement.findings)) if judgement.findings else None
        workings = Workings(salt=salt, measurements=judgement.measurements, recipe=recipe, findings_file=findings)
        record = RoundRecord(
            round=round,
            model_file=write(store.MODEL, encode_weights(weights)),
            aggregate_file=write(store.AGGREGATE, aggregate.encode()),
            workings_file=write(store.WORKINGS, workings.encode()),
            metrics=self._evaluator.metrics(weights),
            reports=reports,
            poll=poll,
        )
        return write(store.RECORD, record.encode())

    def _wrap_up(self) -> None:
        """What follows a finalised round. All of it can be done twice, since a crash may have cut it short."""
        trail, folder = self.trail, self.folder
        for round in trail.rounds[trail.tip :]:
            if round.void:
                folder.set_aside(round.number)
        undo_void_penalties(trail, self._key)
        if trail.federation.terms.penalties:
            report_conflicts(trail, self._key, self.inbox.conflicts)
            if self.archive.agreement.mechanism and trail.tip:
                reveal_streaks(self.archive, self._key, self.step)
        folder.write(folder.model, self.archive.model_file(trail.tip))
        if self.scalars:
            self.scalars.write(self.archive)
        folder.remember(Deployment(address=trail.federation.address, head=trail.federation.connection.head()))

    def _state(self, round: int) -> Weights:
        return read_weights(self.folder.state(round)) if round else {}
