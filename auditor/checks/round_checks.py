"""The checks on each round, in the order of its computation. Each function's name is the check's name."""

from typing import Any

from fedledger.aggregator.abstentions import count_abstentions
from fedledger.aggregator.round_computation import ScreeningResult, restored
from fedledger.auditor.audit import Audit, Replay, UnattributableFault, require
from fedledger.auditor.checks.hidden_sums import hidden_sum
from fedledger.contracts import polls
from fedledger.contracts.abi_types import SealedEvidence
from fedledger.contracts.indexer import NodeState, Penalty
from fedledger.contracts.selection import is_public, require_drawn
from fedledger.errors import Failure, Malformed
from fedledger.kernels.model_step import next_model
from fedledger.protocol.model_file import model_hash
from fedledger.protocol.round_record import ONE, ScreenScores, UpdateStatus, within_tolerance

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
    ledger, terms = audit.ledger, audit.verified_store.agreement.terms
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
    require(replay.submissions.keys() <= set(replay.round.selected), "a node that was not selected took part")


def screens(replay: Replay) -> None:
    """The screens give the recorded scores, within tolerance."""
    audit, recorded = replay.audit, replay.private_record.measurements
    findings = replay.findings
    audit.require_own_screens()
    require(recorded.keys() == audit.step.defence.screens.keys(), "other screens ran than the agreed ones")
    if not recorded:
        return
    try:
        own = audit.step.judge(replay.view(True), replay.earlier_state, ScreeningResult(recorded, findings, {}))
    except (LookupError, ValueError) as error:
        raise Failure(f"a score has no update or finding behind it ({error!r})") from None
    replay.state |= own.state
    for name, measurement in own.measurements.items():
        require(_agree(measurement, recorded[name]), f"the {name} screen does not give the recorded scores")


def weights(replay: Replay) -> None:
    """Weights and clip factors follow exactly from the recorded scores and the agreed rule."""
    computation, private_record, outcome = replay.audit.step, replay.private_record, replay.outcome
    masked = computation.masked(replay.view(False), replay.findings).updates
    recipe = private_record.recipe
    require(len(recipe.weights) == len(recipe.clips) == len(masked), "the recorded weights are of other updates")
    entries = computation.entries(replay.updates, replay.round_submissions, recipe)
    require(entries == replay.round.entries, "the chain was told other weights than were used")
    replay.audit.require_own_screens()
    recipe = computation.recipe(masked, replay.round_submissions, private_record.measurements)
    same = recipe == private_record.recipe and (computation.kernel(recipe), recipe.parameter) == (
        outcome.kernel,
        outcome.parameter,
    )
    require(same, "the agreed rule does not give the recorded weights and clip factors")


def aggregate(replay: Replay) -> None:
    """The updates, and under privacy the noise, give the aggregate on chain and in the store, bit for bit."""
    replay.verified_store.aggregate(replay.round.number)
    require(replay.aggregate.root == replay.outcome.aggregate_root, "the updates do not give the aggregate on chain")


def step(replay: Replay) -> None:
    """The aggregate takes the previous model to this one, bit for bit, unless the nodes voted that one out."""
    verified_store = replay.audit.verified_store
    aggregate, round = replay.aggregate, replay.round
    stepped = restored(verified_store, round.number, replay.reports) or next_model(
        verified_store.model(round.parent), aggregate
    )
    require(
        model_hash(verified_store.agreement.layout, stepped) == replay.outcome.model_hash,
        "the aggregate gives another model",
    )


def evidence(replay: Replay) -> None:
    """The contract was given the evidence that follows from the recorded scores, and no other."""
    audit, round = replay.audit, replay.round
    expected = audit.evidence(round.number)
    if not audit.verified_store.agreement.mechanism:
        require(round.evidence == expected, "the evidence on chain does not follow from the scores")
        return
    private_record = replay.private_record
    root = SealedEvidence(round.number, private_record.salt, expected, private_record.abstentions).root
    require(replay.outcome.evidence_root == root, "the sealed evidence does not follow from the scores")
    if audit.ledger.federation.protocol > 1:
        verified_store, updated = audit.verified_store, replay.updates.nodes
        counted, carried = count_abstentions(
            verified_store.agreement, verified_store, round.number, round.entries, updated, replay.earlier_state
        )
        replay.state |= carried
        require(private_record.abstentions == counted, "other abstentions are counted than the nodes signed")


def opened_evidence(audit: Audit, node: NodeState, penalty: Penalty) -> None:
    """Under central privacy, evidence was opened against a node only for a strike in each of its last few turns."""
    turns = node.turns_since_penalty(penalty.round)
    streak = audit.step.streak(node.index, penalty.offence, turns, audit.evidence)
    require(streak, f"node {node.index} was penalised on scattered evidence")


def reports(replay: Replay) -> None:
    """The record gives the nodes' holdout metrics, pooled features and votes as they signed them."""
    ledger, record = replay.audit.ledger, replay.audit.verified_store.record(replay.round.number)
    require(record.reports == replay.reports, "the nodes reported other figures")
    if replay.reports.votes or record.poll:
        require(
            polls.holds(ledger, record.poll, replay.round.number, replay.round_submissions.notes),
            "the votes are not on chain",
        )


def epsilon(replay: Replay) -> None:
    """The epsilon on chain is what the most-used node has spent."""
    audit, round = replay.audit, replay.round
    spent = audit.verified_store.spent(round.number, set(round.nodes(UpdateStatus.INCLUDED)))
    require(abs(replay.outcome.epsilon - spent) <= 1, "the epsilon on chain is not the one spent")


def _agree(own: ScreenScores, recorded: ScreenScores) -> bool:
    def near(mine: dict[Any, int], theirs: dict[Any, int]) -> bool:
        return mine.keys() == theirs.keys() and all(
            within_tolerance(it / ONE, theirs[key] / ONE) for key, it in mine.items()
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
