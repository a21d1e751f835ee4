"""Who may read updates, and the seeds and files that depend on them.

An aggregator or an auditor may read the rounds of its own time, since nodes train only under officials that they have
accepted. Of earlier rounds it may read the updates of the nodes that have accepted it since.
"""

from fedledger.contracts.folding import RoundTrail
from fedledger.contracts.trail import Trail


def is_official(trail: Trail, address: str) -> bool:
    """Whether an account is the aggregator, an auditor, or a replaced auditor who still has a round to judge."""
    if address == trail.aggregator or address in trail.auditors:
        return True
    if address not in trail.approvals:
        return False
    last = next((round for round in reversed(trail.rounds) if judges(trail, address, round) and not round.void), None)
    return last is not None and (last.outcome is None or trail.federation.read("challengeable", last.number))


def judges(trail: Trail, address: str, round: RoundTrail) -> bool:
    """Whether an account was an auditor when a round was opened, so that its ballots on that round count."""
    return address in round.auditors


def is_after_their_time(trail: Trail, address: str, round: RoundTrail) -> bool:
    """Whether a round was opened after this official was replaced."""
    return not any(named.names(address) for named in trail.appointments[round.appointment :])


def may_read_update(trail: Trail, address: str, round: RoundTrail, node: int) -> bool:
    """Whether an official may read one node's update."""
    if address == round.aggregator or judges(trail, address, round):
        return True
    if is_after_their_time(trail, address, round) or node >= len(trail.nodes):
        return False
    return any(trail.appointments[accepted].names(address) for _, accepted in trail.nodes[node].acceptances)


def may_read_round(trail: Trail, address: str, round: RoundTrail) -> bool:
    """Whether an official may read a round's seeds, scores and aggregate, which depend on all of its updates."""
    if address == round.aggregator or judges(trail, address, round):
        return True
    if round.outcome is None or is_after_their_time(trail, address, round):
        return False
    return all(may_read_update(trail, address, round, node) for node in round.selected)


def closed_through(trail: Trail, address: str) -> int:
    """The last round before an auditor's own time that it may not read, or 0. Its replay starts after that one."""
    for round in reversed(trail.rounds):
        earlier = not round.void and not is_after_their_time(trail, address, round)
        if earlier and not may_read_round(trail, address, round):
            return round.number
    return 0
