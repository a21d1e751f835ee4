"""A penalty in plain words for the site's engineer: what was found, where the stake is, and what the site can do."""

import shlex
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import NamedTuple

from fedledger.auditor.locator import FederationLocator
from fedledger.contracts.abi_types import CaseStatus, StakeState, Status
from fedledger.contracts.indexer import NodeState, Penalty
from fedledger.contracts.ledger import Ledger
from fedledger.protocol.agreement import Policy
from fedledger.protocol.round_record import ONE, Evidence, EvidenceKind, Offence
from fedledger.protocol.versions import PROTOCOL
from fedledger.reporting.absence import rounds_in_words
from fedledger.reporting.rows import ether

# A penalty in one of these stages no longer stands against its node.
LIFTED = (CaseStatus.REJECTED, CaseStatus.EXPIRED, CaseStatus.UNDONE, CaseStatus.REINSTATED)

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
    Offence.SITE_AUDIT: (
        "A site audit replays a node's turns on its own records. Most auditors reported that the agreed training does "
        "not give this node's updates, or that the site did not allow the audit."
    ),
}
_STAGES = {
    CaseStatus.OPEN: "The case is open: the auditors have not decided it.",
    CaseStatus.UPHELD: (
        "The case is upheld: the auditors found that the evidence holds, so the node stays out. That is no "
        "finding that the site meant to cheat, and it takes no stake."
    ),
    CaseStatus.CONFIRMED: "The case is confirmed: most auditors voted to forfeit the stake.",
    CaseStatus.FORFEITED: "The case ended in a forfeit, and the node is banned.",
    CaseStatus.REJECTED: "The penalty is lifted: the auditors rejected it.",
    CaseStatus.EXPIRED: "The penalty is lifted: the auditors did not uphold it in time.",
    CaseStatus.UNDONE: "The penalty is lifted: its round was overturned.",
    CaseStatus.REINSTATED: "The penalty is lifted: the site passed an audit of its turns and its records.",
    CaseStatus.READMITTED: "The owner has readmitted the node.",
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
        remedies = [f"{words} `{command}`" if command else words for words, command in self.remedies]
        return [self.headline, self.meaning, *self.findings, self.stage, *filter(None, [self.money]), *remedies]


def is_penalised(node: NodeState) -> bool:
    """Whether a node has a penalty that was not lifted."""
    return any(penalty.stage not in LIFTED for penalty in node.penalties)


class Explainer:
    """Explains one federation's penalties. Its commands name the federation as `target` does."""

    def __init__(self, target: FederationLocator, ledger: Ledger) -> None:
        self._target = target
        self._ledger = ledger
        self._current = ledger.federation.protocol == PROTOCOL

    def cases(self, node: NodeState) -> list[Case]:
        """The node's penalties, the earliest first."""
        cases, since = [], 0
        for penalty in node.penalties:
            latest = penalty is node.penalties[-1]
            conclusive = penalty.stage is CaseStatus.CONFIRMED and not self._current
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

    def money(self, node: NodeState) -> str:
        """Where a penalised node's stake is, and what will happen to it."""
        stake = f"Its stake of {ether(self._ledger.federation.terms.stake)}"
        if node.place is StakeState.POOL:
            return f"{stake} was forfeited, and went to the other nodes' rewards."
        if node.place is StakeState.OUTSIDE:
            return f"{stake} has been paid back to the site."
        if node.place is StakeState.STAKED:
            return f"{stake} is not in escrow, and is the site's to withdraw."
        held = f"{stake} is in escrow: the contract holds it, and nobody has taken it."
        if node.penalties[-1].stage is CaseStatus.UPHELD and self._closed_early(node.penalties[-1]):
            return f"{held} The audit is over, so the site can have it back now."
        end = f"after {self._deadline(node)}" if self._current else "when the case ends"
        if node.penalties[-1].stage is CaseStatus.CONFIRMED:
            return f"{held} Unless the vote changes, it will be forfeited {end}."
        vote = "vote deliberately to forfeit it" if self._current else "confirm the case"
        if self._current and not self._in_time(node):
            return f"{held} The time for votes ended at {self._deadline(node)}, so the site can have it back."
        return f"{held} The site can have it back {end}, unless most auditors {vote} before then."

    def _closed_early(self, penalty: Penalty) -> bool:
        """Under `run` the auditor's approval ends the wait for a decided case."""
        ledger = self._ledger
        approved = all(ledger.approvals[auditor] >= penalty.round for auditor in ledger.auditors)
        return self._current and ledger.federation.terms.auditors_close_windows and approved

    def _findings(self, node: NodeState, penalty: Penalty, since: int) -> list[str]:
        found = [
            f"Round {round.number}: {_finding(evidence, node.index, self._policy)}"
            for round in self._ledger.rounds[since : penalty.round]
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
        found += [
            f"The auditor {auditor} audited the site through round {order.through}, with the verdict: {report.verdict}."
            for order in node.audits
            if order.through == penalty.round
            for auditor, report in order.reports.items()
        ]
        return found

    def _remedies(self, node: NodeState, penalty: Penalty) -> list[Remedy]:
        remedies = []
        if penalty.offence is Offence.BACKDOOR and penalty.grounds:
            command = self._command("audit node", node, f"{node.index} --trigger trigger.safetensors", signs=False)
            remedies.append(Remedy("Save the mark that was found, and look for it in the site's data:", command))
        if node.place is StakeState.ESCROW:
            remedies.append(self._appeal(node, penalty))
            accepted = self._ledger.appointments[node.accepted_at(self._ledger.block)].auditors
            auditors = ", ".join(accepted if self._current else self._ledger.auditors)
            remedies.append(Remedy(f"Ask the auditors about the case, since they decide it: {auditors}."))
        if penalty.stage is CaseStatus.UPHELD and node.status is Status.SUSPENDED and self._current:
            remedies.append(self._readmission(node))
        if node.place is StakeState.STAKED or (
            node.place is StakeState.ESCROW and penalty.stage is not CaseStatus.CONFIRMED
        ):
            remedies.append(Remedy("To leave, and collect the stake when it is due:", self._command("withdraw", node)))
        return remedies

    def _appeal(self, node: NodeState, penalty: Penalty) -> Remedy:
        if penalty.appeal is not None:
            return Remedy("The site has appealed, which made the auditors vote again. A case has only one appeal.")
        if self._current and not self._in_time(node):
            return Remedy(f"The time to appeal ended at {self._deadline(node)}.")
        until = f"before {self._deadline(node)}" if self._current else "while the contract still takes it"
        words = f"The site can appeal once, {until}. The auditors must then vote again. The grounds are public:"
        return Remedy(words, self._command("appeal", node, '"YOUR GROUNDS"'))

    def _readmission(self, node: NodeState) -> Remedy:
        federation = self._ledger.federation
        if self._target.kit:
            return Remedy(
                "To take part again, mend the cause, have the owner run this, and start the kit again:",
                f"fedledger admit {node.address} --key OWNER_KIT",
            )
        if not self._target.url:
            return Remedy("To take part again, mend the cause and start a new run.")
        return Remedy(
            f"To take part again, mend the cause, have the owner {federation.owner} run this, and restart the node:",
            f"fedledger admit {node.address} --rpc CHAIN_URL --address {federation.address} --key OWNER_KEYSTORE",
        )

    def _command(self, name: str, node: NodeState, arguments: str = "", signs: bool = True) -> str:
        """A chain's URL may hold an access token, so it is never written out."""
        folder = self._target.folder
        if self._target.kit:
            run, options = "SITE_KIT", ""
        elif folder and not self._target.url:
            run, options = shlex.quote(str(folder.path)), f"--node {node.index}" if signs else ""
        else:
            run, options = "CHAIN_URL", f"--address {self._ledger.federation.address} --key KEYSTORE"
        return " ".join(filter(None, ["fedledger", name, run, arguments, options]))

    def _deadline(self, node: NodeState) -> str:
        seconds = self._ledger.federation.read("caseDeadline", node.index)
        return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")

    def _in_time(self, node: NodeState) -> bool:
        federation = self._ledger.federation
        return bool(federation.connection.now() < federation.read("caseDeadline", node.index))

    @cached_property
    def _policy(self) -> Policy:
        return self._ledger.federation.policy()


def _finding(evidence: Evidence, node: int, policy: Policy) -> str:
    score = evidence.score / ONE
    other = evidence.other if evidence.node == node else evidence.node
    match evidence.test:
        case EvidenceKind.EFFORT if evidence.score == 0:
            return "its update changed no parameter."
        case EvidenceKind.EFFORT:
            return (
                f"its update looks like noise, or like the model's own recent changes. Its structure score was "
                f"{score:.3g}, and a score under {policy.effort_below / ONE:g} counts against a site."
            )
        case EvidenceKind.COPY:
            return (
                f"its update is the same as node {other}'s, apart from scale and noise. Their difference had a "
                f"structure score of {score:.3g}, and a score under {policy.effort_below / ONE:g} counts against both."
            )
        case EvidenceKind.SHARED_DATA:
            return (
                f"it seems to train on the same examples as node {other}. Their distinctness score was {score:.3g}, "
                f"and a score of {policy.distinctness_to / ONE:g} or less counts against both."
            )
        case EvidenceKind.TRIGGER:
            return (
                f"its updates teach the model a small pattern that picks a class. Its trigger score was {score:.3g}, "
                f"and a score of {policy.trigger_from / ONE:g} or more counts against a site."
            )
