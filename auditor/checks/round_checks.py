"""The checks on each round. Most compare one field of `compute_round`'s result with what was published.

Each function's name is the check's name.
"""

from collections.abc import Callable, Iterator
from typing import Any

from fedledger.aggregator.evidence import find_streak
from fedledger.auditor.audit import Audit, Replay, Skipped, UnattributableFault, require
from fedledger.auditor.checks.hidden_sums import hidden_sum
from fedledger.contracts import polls
from fedledger.contracts.abi_types import SealedEvidence
from fedledger.contracts.indexer import NodeState, Penalty
from fedledger.contracts.selection import is_public, require_drawn
from fedledger.errors import Failure, Malformed
from fedledger.protocol.model_file import same_bits
from fedledger.protocol.round_record import ONE, ScreenScores, UpdateStatus, within_tolerance
from fedledger.storage.store import update_file

SKETCH_BITS_TOLERANCE = 8


class ChainInconsistent(Failure):
    """The chain's node contradicts itself. No aggregator can cause that."""


def digest(replay: Replay) -> None:
    """The round's events agree with the digest in the contract's own storage."""
    round, ledger = replay.round, replay.audit.ledger
    if ledger.federation.read("digests", round.number, block=ledger.block) != ledger.data(round).digest:
        raise ChainInconsistent("the events do not give the stored digest")


def record(replay: Replay) -> None:
    """The record, and the model that it names, are the ones whose hashes are on chain."""
    verified_store, number = replay.audit.verified_store, replay.round.number
    require(verified_store.record(number).round == number, "the record is that of another round")
    verified_store.model(number)


def selection(replay: Replay) -> None:
    """The agreed draw selects these nodes."""
    audit = replay.audit
    ledger, terms = audit.ledger, audit.agreement_at(replay.round.number).terms
    if not is_public(ledger):
        require_drawn(ledger, terms, replay.round, replay.seeds)
        return
    try:
        require_drawn(ledger, terms, replay.round)
    except Malformed as error:
        # The draw rests on block hashes and numbers, which a reorganisation can change after the aggregator has signed.
        raise UnattributableFault(str(error)) from None


def updates(replay: Replay) -> None:
    """Every update is there, and is the one that its node signed and committed to."""
    if replay.is_pruned:
        _read_what_pruning_left(replay)
    require(replay.submissions.keys() <= set(replay.round.selected), "a node that was not selected took part")


def screens(replay: Replay) -> None:
    """The screens give the recorded scores, within tolerance."""
    # A file that does not match its hash is a fault even where the screens cannot be run.
    _ = replay.findings
    recorded, agreed = replay.measurements, replay.result.computation.defence.screens
    require(recorded.keys() == agreed.keys(), "other screens ran than the agreed ones")
    try:
        own = replay.result.measurements
    except (LookupError, ValueError) as error:
        raise Failure(f"a score has no update or finding behind it ({error!r})") from None
    for name, measurement in own.items():
        require(_agree(measurement, recorded[name]), f"the {name} screen does not give the recorded scores")


def weights(replay: Replay) -> None:
    """Weights and clip factors follow exactly from the recorded scores and the agreed rule."""
    recorded, outcome, count = replay.plan, replay.outcome, len(replay.updates)
    require(len(recorded.weights) == len(recorded.clips) == count, "the recorded weights are of other updates")
    result = replay.result
    require(result.entries == replay.entries, "the chain was told other weights than were used")
    on_chain = result.computation.kernel(result.plan) == outcome.kernel and result.plan.parameter == outcome.parameter
    require(result.plan == recorded and on_chain, "the agreed rule does not give the recorded weights and clip factors")


def aggregate(replay: Replay) -> None:
    """The updates, and under privacy the noise, give the aggregate on chain and in the store, bit for bit."""
    # The store's files are checked against the roots on chain as they are read, so nothing is hashed again.
    published = replay.verified_store.aggregate(replay.round.number)
    require(replay.result.aggregate.same_as(published), "the updates do not give the aggregate on chain")


def step(replay: Replay) -> None:
    """The algorithm takes the previous model to this one, bit for bit, unless the nodes voted that one out."""
    own = replay.result.model
    require(same_bits(own, replay.history.model(replay.round.number)), "the aggregate gives another model")


def evidence(replay: Replay) -> None:
    """The contract was given the evidence that follows from the recorded scores, and no other."""
    round, private_record, expected = replay.round, replay.private_record, replay.result.evidence
    if not replay.history.capabilities.conceals_contributions:
        require(round.evidence == expected, "the evidence on chain does not follow from the scores")
        return
    root = SealedEvidence(round.number, private_record.salt, expected, private_record.abstentions).root
    require(replay.outcome.evidence_root == root, "the sealed evidence does not follow from the scores")
    counted = replay.result.abstentions
    require(private_record.abstentions == counted, "other abstentions are counted than the nodes signed")


def opened_evidence(audit: Audit, node: NodeState, penalty: Penalty) -> None:
    """Sealed evidence was opened against a node only for a strike in each of its last few turns."""
    streak = find_streak(audit.agreement_at(penalty.round).policy, node, penalty.offence, penalty.round, audit.evidence)
    require(streak, f"node {node.index} was penalised on scattered evidence")


def reports(replay: Replay) -> None:
    """The record gives the nodes' holdout metrics, pooled features and votes as they signed them."""
    number, result = replay.round.number, replay.result
    record = replay.history.record(number)
    require(record.reports == result.reports, "the nodes reported other figures")
    if result.reports.votes or record.poll:
        on_chain = polls.holds(replay.audit.ledger, record.poll, number, result.submissions.notes)
        require(on_chain, "the votes are not on chain")


def epsilon(replay: Replay) -> None:
    """The epsilon on chain is what the most-used node has spent."""
    require(abs(replay.outcome.epsilon - replay.result.epsilon) <= 1, "the epsilon on chain is not the one spent")


def task(replay: Replay) -> None:
    """The auditor holds the version of the project under which the round ran."""
    audit, number = replay.audit, replay.round.number
    if number > audit.closed_through and not audit.holds_project(number):
        audit.config_at(number)


def stopping(replay: Replay) -> None:
    """The run's patience was not spent before this round, and its model gives the recorded validation metrics."""
    audit, round = replay.audit, replay.round
    require(not audit.early_stopping.is_due(round.parent, round.amendment), "the run should have stopped before it")
    if round.number <= audit.closed_through:
        audit.require_open(round.number)
    own, recorded = audit.validation_metrics(round.number), replay.history.record(round.number).validation_metrics
    if own.keys() != recorded.keys() or not all(_near(value, recorded[name]) for name, value in own.items()):
        # The task's own evaluation may differ with the hardware, which is not the aggregator's doing.
        raise UnattributableFault("the model does not give the recorded validation metrics")


def checks_of(replay: Replay) -> Iterator[Callable[[Replay], None]]:
    """The checks that a round must pass, in order."""
    if replay.audit.ledger.revisions():
        yield task
    yield from EACH_ROUND
    try:
        stops_early = replay.audit.agreement_at(replay.round.number).terms.stopping is not None
    except Skipped:
        # The checks before this one have reported it.
        return
    if stops_early:
        yield stopping


def _near(own: float | None, recorded: float | None) -> bool:
    return own == recorded if own is None or recorded is None else bool(within_tolerance(own, recorded))


def _read_what_pruning_left(replay: Replay) -> None:
    audit, number = replay.audit, replay.round.number
    for entry in replay.entries:
        present = update_file(number, entry.node) in (audit.names or ())
        kept = present or not audit.pruned.removes(audit.ledger, number, entry.node)
        if entry.part is not UpdateStatus.MISSING and kept:
            replay.verified_store.submission(number, entry.node)


def _agree(own: ScreenScores, recorded: ScreenScores) -> bool:
    def near(mine: dict[Any, int], theirs: dict[Any, int]) -> bool:
        return mine.keys() == theirs.keys() and all(
            within_tolerance(value / ONE, theirs[key] / ONE) for key, value in mine.items()
        )

    return (
        own.abstained == recorded.abstained
        and near(own.scores, recorded.scores)
        and near(own.figures, recorded.figures)
        and [(pair.test, pair.nodes) for pair in own.pairs] == [(pair.test, pair.nodes) for pair in recorded.pairs]
        and all(
            within_tolerance(mine.difference / ONE, theirs.difference / ONE)
            and (int(a, 16) ^ int(b, 16)).bit_count() <= SKETCH_BITS_TOLERANCE
            for mine, theirs in zip(own.pairs, recorded.pairs, strict=True)
            for a, b in zip(mine.sketches, theirs.sketches, strict=True)
        )
    )


EACH_ROUND = (
    digest,
    record,
    selection,
    updates,
    screens,
    weights,
    aggregate,
    step,
    evidence,
    reports,
    epsilon,
    hidden_sum,
)
