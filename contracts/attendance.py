"""Each node's part in each round, as far as the chain shows it. All of this is public."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from itertools import groupby

from fedledger.contracts.abi_types import Status
from fedledger.contracts.indexer import NodeState, RoundState
from fedledger.protocol.round_record import UpdateStatus
from fedledger.reporting.absence import Reason, Turnout

_TURNOUTS = {
    UpdateStatus.ABSTAINED: Turnout.ABSTAINED,
    UpdateStatus.UNUSED: Turnout.UNUSED,
    UpdateStatus.EXCLUDED: Turnout.LEFT_OUT,
    UpdateStatus.INCLUDED: Turnout.INCLUDED,
}
_WORDS = {
    Turnout.NOT_JOINED: (
        "It had not joined yet, had left, or had not accepted the amendment in force. If it should take part, start "
        "its node and read that node's log."
    ),
    Turnout.UNUSED: (
        "Its update arrived but was not used: the round was skipped, or its hidden sum was opened without this node."
    ),
    Turnout.ABSTAINED: "It answered that it had no update. The node's own log gives the cause and what to do.",
    Turnout.MISSING: (
        "No answer arrived before the deadline. Check that the node runs and reaches the aggregator, and that "
        "deadline_seconds leaves it time to train."
    ),
    Turnout.LEFT_OUT: (
        "Its update got no weight, or under a tenth of the median. The site and the auditors can read why with "
        "`fedledger audit node` and their own keystore."
    ),
    Turnout.SUSPENDED: "A penalty kept it out.",
}
_REASONS = {turnout: Reason(turnout=turnout, text=text) for turnout, text in _WORDS.items()}


def public_reason(turnout: Turnout) -> Reason:
    """What anyone can say of a node that did not shape a round's model."""
    return _REASONS[turnout]


def turnouts(round: RoundState) -> dict[int, Turnout]:
    """The part of each node that a finalised round selected."""
    found = dict.fromkeys(round.selected, Turnout.MISSING)
    for part, turnout in _TURNOUTS.items():
        found |= dict.fromkeys(round.nodes(part), turnout)
    return found


def inactive_in(node: NodeState, rounds: Sequence[RoundState]) -> Iterator[tuple[slice, Turnout]]:
    """The stretches of `rounds` whose nodes were drawn while this one was not active, or had not accepted the terms."""
    statuses = [(0, Status.UNKNOWN), *node.statuses]
    starts = [bisect_left(rounds, block, key=lambda round: round.basis) for block, _ in statuses]
    for (_, status), start, stop in zip(statuses, starts, [*starts[1:], len(rounds)], strict=True):
        if status is not Status.ACTIVE and start < stop:
            penalised = status in (Status.SUSPENDED, Status.BANNED)
            yield slice(start, stop), Turnout.SUSPENDED if penalised else Turnout.NOT_JOINED
        elif start < stop and rounds[stop - 1].in_force:
            for accepted, places in groupby(range(start, stop), lambda place: _accepted(node, rounds[place])):
                stretch = list(places)
                if not accepted:
                    yield slice(stretch[0], stretch[-1] + 1), Turnout.NOT_JOINED


def _accepted(node: NodeState, round: RoundState) -> bool:
    return round.in_force is None or round.in_force.accepted_by(node.address, round.basis)
