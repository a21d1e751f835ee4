"""A penalty in plain words for the site's engineer: what was found, where the stake is, and what the site can do."""

import shlex
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from fedledger.absence import rounds_in_words
from fedledger.agreement import Policy
from fedledger.auditor.target import Target
from fedledger.contracts.folding import NodeTrail, Penalty
from fedledger.contracts.trail import Trail
from fedledger.contracts.values import Place, Stage, Status
from fedledger.protocol import PROTOCOL
from fedledger.record import ONE, Evidence, Offence, Test
from fedledger.rows import ether

# A penalty in one of these stages no longer stands against its node.
LIFTED = (Stage.REJECTED, Stage.EXPIRED, Stage.UNDONE)

_OFFENCES = {
    Offence.FREE_RIDING: (
        "Free-riding means sending updates that did not come from training on the site's own data. An honest site "
        "can look like that if its code adds noise to its update."
    ),
    Offence.SYBIL: (
        "Sybil means that several nodes seem to be one party, with the same data or the same updates. Honest sites "
        "can look like that if they hold the same records, such as a public data set."
    ),
    Offence.BACKDOOR: (
        "A backdoor is a mark that makes the model give a chosen answer. An honest site can teach one if a scanner "
        "or a stamp marks the examples of one class."
    ),
    Offence.PROTOCOL: (
        "A protocol fault means that the node's key signed two different updates for one round. That happens if two "
        "copies of the node run."
    ),
}
_STAGES = {
    Stage.OPEN: "The case is open: the auditors have not decided it.",
    Stage.UPHELD: (
        "The case is upheld: the auditors found that the evidence holds, so the node stays out. That is no "
        "finding that the site meant to cheat, and it takes no stake."
    ),
    Stage.CONFIRMED: "The case is confirmed: most auditors voted to forfeit the stake.",
    Stage.FORFEITED: "The case ended in a forfeit, and the node is banned.",
    Stage.REJECTED: "The penalty is lifted: the auditors rejected it.",
    Stage.EXPIRED: "The penalty is lifted: the auditors did not uphold it in time.",
    Stage.UNDONE: "The penalty is lifted: its round was overturned.",
    Stage.READMITTED: "The owner has readmitted the node.",
}
_CONFIRMED_IN_PROTOCOL_1 = "The case is confirmed: most auditors agreed with evidence that this run took as conclusive."


class Remedy(NamedTuple):
    """Something that the site can do, and the command for it if there is one."""

    words: str
    command: str | None = None


@dataclass(frozen=True)
class Case:
    """One penalty, explained. Only a node's latest case has `money` and `remedies`."""

    penalty: Penalty
    headline: str
    meaning: str
    findings: list[str]
    stage: str
    money: str | None
    remedies: list[Remedy]

    def lines(self) -> list[str]:
        """All of it, a sentence or a few to a line."""
        remedies = [f"{it.words} `{it.command}`" if it.command else it.words for it in self.remedies]
        return [self.headline, self.meaning, *self.findings, self.stage, *filter(None, [self.money]), *remedies]


def is_penalised(node: NodeTrail) -> bool:
    """Whether a node has a penalty that was not lifted."""
    return any(penalty.stage not in LIFTED for penalty in node.penalties)


class Explainer:
    """Explains one federation's penalties. Its commands name the federation as `target` does."""

    def __init__(self, target: Target, trail: Trail) -> None:
        self._target = target
        self._trail = trail
        self._current = trail.federation.protocol == PROTOCOL

    def cases(self, node: NodeTrail) -> list[Case]:
        """The node's penalties, the earliest first."""
        cases, since = [], 0
        for penalty in node.penalties:
            latest = penalty is node.penalties[-1]
            conclusive = penalty.stage is Stage.CONFIRMED and not self._current
            cases.append(
                Case(
                    penalty=penalty,
                    headline=f"Suspended after round {penalty.round} for: {penalty.offence}.",
                    meaning=_OFFENCES[penalty.offence],
                    findings=self._findings(node, penalty, since),
                    stage=_CONFIRMED_IN_PROTOCOL_1 if conclusive else _STAGES[penalty.stage],
                    money=self.money(node) if latest else None,
                    remedies=self._remedies(node, penalty) if latest else [],
                )
            )
            since = penalty.round
        return cases

    def money(self, node: NodeTrail) -> str:
        """Where a penalised node's stake is, and what will happen to it."""
        stake = f"Its stake of {ether(self._trail.federation.terms.stake)}"
        if node.place is Place.POOL:
            return f"{stake} was forfeited, and went to the other nodes' rewards."
        if node.place is Place.OUTSIDE:
            return f"{stake} has been paid back to the site."
        if node.place is Place.STAKED:
            return f"{stake} is not in escrow, and is the site's to withdraw."
        held = f"{stake} is in escrow: the contract holds it, and nobody has taken it."
        if node.penalties[-1].stage is Stage.UPHELD and self._closed_early(node.penalties[-1]):
            return f"{held} The audit is over, so the site can have it back now."
        end = f"after {self._deadline(node)}" if self._current else "when the case ends"
        if node.penalties[-1].stage is Stage.CONFIRMED:
            return f"{held} Unless the vote changes, it will be forfeited {end}."
        vote = "vote deliberately to forfeit it" if self._current else "confirm the case"
        if self._current and not self._in_time(node):
            return f"{held} The time for votes ended at {self._deadline(node)}, so the site can have it back."
        return f"{held} The site can have it back {end}, unless most auditors {vote} before then."

    def _closed_early(self, penalty: Penalty) -> bool:
        """Under `run` the auditor's approval ends the wait for a decided case."""
        trail = self._trail
        approved = all(trail.approvals[auditor] >= penalty.round for auditor in trail.auditors)
        return self._current and trail.federation.terms.auditors_close_windows and approved

    def _findings(self, node: NodeTrail, penalty: Penalty, since: int) -> list[str]:
        found = [
            f"Round {round.number}: {_finding(evidence, node.index, self._policy)}"
            for round in self._trail.rounds[since : penalty.round]
            for evidence in round.evidence
            if node.index in evidence.accused and evidence.test.offence is penalty.offence
        ]
        if penalty.grounds:
            found.append(
                "A strike is a round in which a measurement is past the agreed limit, and "
                f"{self._policy.strikes(penalty.offence)} strikes suspend a node. This node's were in "
                f"{rounds_in_words(penalty.grounds)}."
            )
        if penalty.offence is Offence.BACKDOOR:
            found += [
                f"The auditor {auditor} traced wrong answers to its updates, in the trace {digest}."
                for auditor, digest in node.charges
            ]
        return found

    def _remedies(self, node: NodeTrail, penalty: Penalty) -> list[Remedy]:
        remedies = []
        if penalty.offence is Offence.BACKDOOR and penalty.grounds:
            command = self._command("audit node", node, f"{node.index} --trigger trigger.safetensors", signs=False)
            remedies.append(Remedy("Save the mark that was found, and look for it in the site's data:", command))
        if node.place is Place.ESCROW:
            remedies.append(self._appeal(node, penalty))
            accepted = self._trail.appointments[node.accepted_at(self._trail.block)].auditors
            auditors = ", ".join(accepted if self._current else self._trail.auditors)
            remedies.append(Remedy(f"Ask the auditors about the case, since they decide it: {auditors}."))
        if penalty.stage is Stage.UPHELD and node.status is Status.SUSPENDED and self._current:
            remedies.append(self._readmission(node))
        if node.place is Place.STAKED or (node.place is Place.ESCROW and penalty.stage is not Stage.CONFIRMED):
            remedies.append(Remedy("To leave, and collect the stake when it is due:", self._command("withdraw", node)))
        return remedies

    def _appeal(self, node: NodeTrail, penalty: Penalty) -> Remedy:
        if penalty.appeal is not None:
            return Remedy("The site has appealed, which made the auditors vote again. A case has only one appeal.")
        if self._current and not self._in_time(node):
            return Remedy(f"The time to appeal ended at {self._deadline(node)}.")
        until = f"before {self._deadline(node)}" if self._current else "while the contract still takes it"
        words = f"The site can appeal once, {until}. The auditors must then vote again. The grounds are public:"
        return Remedy(words, self._command("appeal", node, '"YOUR GROUNDS"'))

    def _readmission(self, node: NodeTrail) -> Remedy:
        federation = self._trail.federation
        if not self._target.url:
            return Remedy("To take part again, mend the cause and start a new run.")
        return Remedy(
            f"To take part again, mend the cause, have the owner {federation.owner} run this, and restart the node:",
            f"fedledger admit {node.address} --rpc CHAIN_URL --address {federation.address} --key OWNER_KEYSTORE",
        )

    def _command(self, name: str, node: NodeTrail, arguments: str = "", signs: bool = True) -> str:
        """A chain's URL may hold an access token, so it is never written out."""
        folder = self._target.folder
        if folder and not self._target.url:
            run, options = shlex.quote(str(folder.path)), f"--node {node.index}" if signs else ""
        else:
            run, options = "CHAIN_URL", f"--address {self._trail.federation.address} --key KEYSTORE"
        return " ".join(filter(None, ["fedledger", name, run, arguments, options]))

    def _deadline(self, node: NodeTrail) -> str:
        seconds = self._trail.federation.read("caseDeadline", node.index)
        return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")

    def _in_time(self, node: NodeTrail) -> bool:
        federation = self._trail.federation
        return bool(federation.connection.now() < federation.read("caseDeadline", node.index))

    @cached_property
    def _policy(self) -> Policy:
        return self._trail.federation.policy()


def _finding(evidence: Evidence, node: int, policy: Policy) -> str:
    score = evidence.score / ONE
    other = evidence.other if evidence.node == node else evidence.node
    match evidence.test:
        case Test.EFFORT if evidence.score == 0:
            return "its update changed no parameter."
        case Test.EFFORT:
            return (
                f"its update looks like noise, or like the model's own recent changes. Its structure score was "
                f"{score:.3g}, and a score under {policy.effort_below / ONE:g} counts against a site."
            )
        case Test.COPY:
            return (
                f"its update is the same as node {other}'s, apart from scale and noise. Their difference had a "
                f"structure score of {score:.3g}, and a score under {policy.effort_below / ONE:g} counts against both."
            )
        case Test.SHARED_DATA:
            return (
                f"it seems to train on the same examples as node {other}. Their distinctness score was {score:.3g}, "
                f"and a score of {policy.distinctness_to / ONE:g} or less counts against both."
            )
        case Test.TRIGGER:
            return (
                f"its updates teach the model a small pattern that picks a class. Its trigger score was {score:.3g}, "
                f"and a score of {policy.trigger_from / ONE:g} or more counts against a site."
            )
