"""A penalty in words that the penalised site can check."""

from fedledger.agreement import Policy
from fedledger.contracts.folding import NodeTrail, Penalty
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Stage
from fedledger.record import ONE, Evidence, Offence, Test

_STAGES = {
    Stage.OPEN: "The stake is in escrow, and goes back unless most auditors confirm. `fedledger appeal` objects.",
    Stage.CONFIRMED: "The auditors confirmed it. The stake is forfeited when the time to appeal runs out.",
    Stage.UPHELD: "The auditors upheld it, but have not taken the stake. Mend the cause, then ask for readmission.",
    Stage.FORFEITED: "The auditors confirmed it, and the stake went to the other nodes' rewards.",
    Stage.REJECTED: "The auditors rejected it, and the stake went back.",
    Stage.EXPIRED: "The auditors did not confirm it in time, and the stake went back.",
    Stage.UNDONE: "Its round was overturned, so the stake went back.",
    Stage.READMITTED: "The node was readmitted with its stake. A repeat would forfeit it.",
}


def explain(trail: Trail, node: NodeTrail) -> list[str]:
    policy, lines, since = trail.federation.policy(), [], 0
    for penalty in node.penalties:
        lines.append(f"Penalised after round {penalty.round} for: {penalty.offence}.")
        lines += _grounds(trail, node, penalty, since, policy)
        lines.append(_STAGES[penalty.stage])
        since = penalty.round
    return lines


def _grounds(trail: Trail, node: NodeTrail, penalty: Penalty, since: int, policy: Policy) -> list[str]:
    if penalty.offence is Offence.PROTOCOL:
        return ["Its key signed two different updates for that round. Check that only one copy of the node runs."]
    traced = node.charges if penalty.offence is Offence.BACKDOOR else []
    return [
        *(
            f"Round {round.number}: {_finding(evidence, node.index, policy)}"
            for round in trail.rounds[since : penalty.round]
            for evidence in round.evidence
            if node.index in evidence.accused and evidence.test.offence is penalty.offence
        ),
        *(
            f"Auditor {auditor} traced wrong answers to its updates, in the trace {digest}."
            for auditor, digest in traced
        ),
    ]


def _finding(evidence: Evidence, node: int, policy: Policy) -> str:
    score, other = evidence.score / ONE, evidence.other if evidence.node == node else evidence.node
    match evidence.test:
        case Test.EFFORT if evidence.score == 0:
            return "its update changed no parameter."
        case Test.EFFORT:
            return (
                f"without the recent global changes, its update looks like noise: structure {score:g}, where "
                f"under {policy.effort_below / ONE:g} is a strike. Check that it trains on its own data."
            )
        case Test.COPY:
            return (
                f"its update is node {other}'s, up to scale and noise: their difference has structure {score:g}, "
                f"where under {policy.effort_below / ONE:g} is a strike."
            )
        case Test.SHARED_DATA:
            return (
                f"it seems to train on the same examples as node {other}: distinctness {score:g}, where up to "
                f"{policy.distinctness_to / ONE:g} is a strike. Check whether the two sites hold the same records."
            )
        case Test.TRIGGER:
            return (
                f"its updates teach the model a small pattern that picks a class: strength {score:g}, where from "
                f"{policy.trigger_from / ONE:g} is a strike. `--trigger FILE` saves it. Check for a mark that "
                "only one class's examples carry."
            )
