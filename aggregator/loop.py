"""The round loop. It keeps nothing that it cannot read again from the chain and its folder."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from time import sleep

from eth_account.signers.local import LocalAccount

from fedledger import store
from fedledger.aggregator.defence import Defence
from fedledger.aggregator.inbox import Inbox
from fedledger.aggregator.step import Attendance, Step
from fedledger.contracts.archive import Archive
from fedledger.contracts.federation import Reverted
from fedledger.contracts.trail import RoundTrail, Trail
from fedledger.contracts.values import Outcome, SealedEvidence, Status, signed_commitment
from fedledger.document import NO_HASH, to_hex
from fedledger.errors import BadInput, Failure
from fedledger.exact.step import next_model
from fedledger.folder import Deployment, Folder
from fedledger.layout import Weights
from fedledger.learning.evaluation import Evaluator
from fedledger.learning.task import Task
from fedledger.learning.validation import Validation, validation_hash
from fedledger.model import encode_weights, model_hash, read_weights
from fedledger.progress import Progress
from fedledger.record import Kernel, Part, RoundRecord, Workings
from fedledger.seeds import Secrets, derive

log = logging.getLogger(__name__)

POLL_SECONDS = 0.1
# After this many rounds in a row that change nothing, going on would only use up the agreed rounds.
MAX_SKIPPED = 3


class Aggregator:
    def __init__(self, task: Task, trail: Trail, folder: Folder, key: LocalAccount) -> None:
        if key.address != trail.aggregator:
            raise BadInput(f"{key.address} is not this federation's aggregator; use the key of {trail.aggregator}")
        self.trail = trail
        self.archive = Archive(trail, folder.store)
        self.inbox = Inbox(self.archive, folder.store, key)
        agreement = self.archive.agreement
        agreement.require(task.config)
        if validation_hash(task) != agreement.validation:
            raise BadInput("validation_dataset() does not give the agreed validation set; restore its data")
        if not trail.rounds and folder.secrets() is None:
            folder.keep_secrets(Secrets.generate())
        if (secrets := folder.secrets()) is None:
            raise BadInput(f"{folder.private} has lost secrets.json; restore it, or ask an auditor for its copy")
        self.secrets = secrets
        self._folder = folder
        self._key = key
        self._step = Step(agreement, Defence.of(agreement.terms, task.config.path.parent))
        self._evaluator = Evaluator(task, self.archive.frozen)
        used = self._step.defence.uses_validation and agreement.validation != NO_HASH
        self._validation = Validation(task, self.archive.model(0) | self.archive.frozen) if used else None

    def run(self, gather: Callable[[RoundTrail], None], progress: Progress) -> None:
        """`gather` returns once every selected node's answer is in the inbox, or its deadline has passed."""
        trail, skipped = self.trail, 0
        while True:
            trail.refresh()
            self._wrap_up()
            progress("Training", trail.finalised, self.archive.agreement.terms.rounds)
            if trail.finished:
                return
            if skipped >= MAX_SKIPPED:
                raise Failure(
                    f"the last {skipped} rounds had no quorum or no usable update; mend the nodes that missed them "
                    "or abstained, then start again to resume"
                )
            if round := trail.open_round or self._open():
                if not round.sealed:
                    gather(round)
                    self._seal(round)
                skipped = skipped + 1 if self._finalise(round) is Kernel.SKIPPED else 0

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

    def _seal(self, round: RoundTrail) -> None:
        answers = self.inbox.close(round)
        while not round.sealed:
            batch = [answers[node] for node in sorted(answers) if node not in round.commitments]
            try:
                self.trail.federation.seal(self._key, round.number, batch)
            except Reverted as refusal:
                # A node that left after it answered has no commitment, so the round must wait out its deadline.
                if refusal.error != "StillWaiting":
                    raise
                while self.trail.federation.connection.now() < round.deadline:
                    sleep(POLL_SECONDS)
            self.trail.refresh()

    def _finalise(self, round: RoundTrail) -> Kernel:
        number, step, agreement = round.number, self._step, self.archive.agreement
        answers = self.inbox.committed(round)
        updates = self.archive.updates(answers)
        attendance = Attendance(len(round.selected), round.commitments, frozenset(answers))
        view = step.view(number, updates, self.archive, self._validation, self.secrets)
        judgement = step.judge(view, self._screen_state(number - 1))
        recipe = step.recipe(updates, attendance, judgement.measurements)
        aggregate = step.aggregate(view, attendance, recipe, self.secrets.seed("noise", number))
        weights = next_model(view.model, aggregate)
        entries, evidence = step.entries(updates, attendance, recipe), step.evidence(judgement.measurements)

        def write(name: str, data: bytes) -> str:
            return self._folder.store.write(store.round_file(number, name), data)

        workings = Workings(
            salt=to_hex(derive(self.secrets.seed("screens", number), "salt")),
            measurements=judgement.measurements,
            recipe=recipe,
            findings_file=write(store.FINDINGS, encode_weights(judgement.findings)) if judgement.findings else None,
        )
        record = RoundRecord(
            round=number,
            model_file=write(store.MODEL, encode_weights(weights)),
            workings_file=write(store.WORKINGS, workings.encode()),
            metrics=self._evaluator.metrics(weights),
        )
        if judgement.state:
            self._folder.write(self._folder.screen_state(number), encode_weights(judgement.state))
        mechanism, joining = (agreement.mechanism, {entry.node for entry in entries if entry.part is Part.INCLUDED})
        outcome = Outcome(
            round=number,
            kernel=recipe.kernel,
            trim=recipe.trim,
            epsilon=min(mechanism.spent(self.trail.most_turns(number, joining)), self.trail.federation.terms.epsilon)
            if mechanism
            else 0,
            aggregate_root=aggregate.root,
            model_hash=model_hash(agreement.layout, weights),
            record_hash=write(store.RECORD, record.encode()),
            evidence_root=SealedEvidence(number, workings.salt, evidence).root if mechanism else NO_HASH,
        )
        self.trail.federation.finalise(self._key, outcome, entries, [] if mechanism else evidence)
        return recipe.kernel

    def _wrap_up(self) -> None:
        """What follows a finalised round. All of it can be done twice, since a crash may have cut it short."""
        trail, folder = self.trail, self._folder
        if trail.federation.terms.penalties:
            self._report_conflicts()
            if self.archive.agreement.mechanism and trail.finalised:
                self._reveal(trail.finalised)
        folder.write(folder.model, self.archive.model_file(trail.finalised))
        folder.remember(Deployment(address=trail.federation.address, head=trail.federation.connection.head()))
        folder.screen_state(trail.finalised - 1).unlink(missing_ok=True)

    def _report_conflicts(self) -> None:
        while self.inbox.conflicts and not self.trail.open_round:
            first, second = self.inbox.conflicts.popitem()[1]
            self._accuse("reportConflict", first.slot.round, signed_commitment(first), signed_commitment(second))

    def _reveal(self, round: int) -> None:
        @cache
        def sealed(turn: int) -> SealedEvidence:
            workings = self.archive.workings(turn)
            return SealedEvidence(turn, workings.salt, self._step.evidence(workings.measurements))

        for evidence in sealed(round).items:
            for node in (self.trail.nodes[index] for index in evidence.accused):
                since = node.penalties[-1].round if node.penalties else 0
                turns = [turn for turn in node.turns if turn > since]
                if streak := self._step.streak(
                    node.index, evidence.test.offence, turns, lambda turn: sealed(turn).items
                ):
                    self._accuse("reveal", [sealed(turn).opening(place) for turn, place in streak])

    def _accuse(self, function: str, *arguments: object) -> None:
        # The contract refuses where no penalty follows: the node is suspended already, or has withdrawn.
        with suppress(Reverted):
            self.trail.federation.send(self._key, function, *arguments)
        self.trail.refresh()

    def _screen_state(self, round: int) -> Weights:
        path = self._folder.screen_state(round)
        return read_weights(path) if path.is_file() else {}
