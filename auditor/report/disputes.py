"""What happened to each overturned or disputed round, in words."""

from dataclasses import dataclass
from itertools import takewhile

from fedledger.absence import rounds_in_words
from fedledger.contracts.folding import RoundTrail
from fedledger.contracts.trail import Trail
from fedledger.rows import ether


@dataclass(frozen=True)
class Dispute:
    """A headline about one round, and the facts behind it under their labels."""

    round: int
    headline: str
    facts: dict[str, str]


def disputes(trail: Trail) -> list[Dispute]:
    """Each overturn, and each standing round that an auditor has voted against."""
    found = []
    for round in trail.rounds:
        if round.overturned_by:
            found.append(_overturn(trail, round))
        elif not round.void and (round.impeached_by or round.unavailable_to):
            votes = {"Found a fault": round.impeached_by, "Could not get its files": round.unavailable_to}
            headline = f"Round {round.number} is disputed, but stands: most of its auditors have not voted against it."
            found.append(Dispute(round.number, headline, {why: ", ".join(who) for why, who in votes.items() if who}))
    return found


def _overturn(trail: Trail, round: RoundTrail) -> Dispute:
    built_on_it = takewhile(lambda later: later.parent >= round.number, trail.rounds[round.number :])
    void = [round.number, *(later.number for later in built_on_it)]
    verb = "is void. It is" if len(void) == 1 else "are void. They are"
    headline = f"{rounds_in_words(void).capitalize()} {verb} no part of the model."
    facts = {
        "Why": _proof(trail, round),
        "Transaction": round.overturned_in or "",
        "The bond": _bond(trail, round),
        "Who took over": _successor(trail, round, void[-1]),
    }
    return Dispute(round.number, headline, facts)


def _proof(trail: Trail, round: RoundTrail) -> str:
    if round.overturned_by != "auditors":
        return (
            f"{_role(trail, round.overturned_by or '')} proved to the contract that the aggregator {round.aggregator} "
            f"did not compute round {round.number} as agreed."
        )
    votes = {"found a fault in it": round.impeached_by, "could not get its files": round.unavailable_to}
    grounds = "; ".join(f"{', '.join(who)} {why}" for why, who in votes.items() if who)
    return f"Most auditors voted against round {round.number} of the aggregator {round.aggregator}: {grounds}."


def _role(trail: Trail, address: str) -> str:
    if address in trail.approvals:
        return f"The auditor {address}"
    if address in trail.node_at:
        return f"Node {trail.node_at[address].index}, {address},"
    if address == trail.federation.owner:
        return f"The owner {address}"
    return f"The account {address}, which is no node or auditor,"


def _bond(trail: Trail, round: RoundTrail) -> str:
    bond = f"The aggregator's bond of {ether(trail.federation.terms.bond)}"
    if round.overturned_in in trail.bonds_lost:
        shared = round.overturned_by not in ("auditors", round.aggregator)
        return f"{bond} was lost" + (", and half of it went to the challenger." if shared else ".")
    others = [transaction for transaction, loser in trail.bonds_lost.items() if loser == round.aggregator]
    if others:
        return f"{bond} was lost in another transaction, {others[-1]}."
    return f"{bond} was not taken."


def _successor(trail: Trail, round: RoundTrail, last_void: int) -> str:
    model = f"the model of round {round.parent}" if round.parent else "the starting model"
    if last_void == len(trail.rounds):
        if trail.aggregator == round.aggregator:
            return f"Nobody yet. Training would go on from {model}."
        return f"The owner has named {trail.aggregator}, which has not opened a round yet."
    following = trail.rounds[last_void]
    who = "The same aggregator" if following.aggregator == round.aggregator else "The new aggregator"
    return f"{who}, {following.aggregator}, went on in round {following.number} from {model}."
