"""The result of an audit."""

from fedledger.errors import Failure
from fedledger.protocol.document import Document

PRUNED = "the aggregator has pruned updates of rounds that can no longer be challenged"
NOT_ACCEPTED = "not every node of the earlier rounds has accepted this auditor"


class Fault(Document):
    """A check that failed. Round 0 stands for the agreement and the starting model.

    The aggregator answers for a fault `of_a_round`, which rests on what it signed. A fault is `unavailable` if a file
    was missing or was not the one committed to, which may as well be the doing of a disk, a proxy or the network. A
    `blameless` fault is certain, and overturns its round, but may be another's doing, so it costs no bond.
    """

    round: int
    check: str
    cause: str
    of_a_round: bool
    unavailable: bool = False
    blameless: bool = False

    @property
    def overturns(self) -> bool:
        """Whether an auditor who is sure of it votes to overturn its round."""
        return self.of_a_round or self.blameless or self.unavailable

    def __str__(self) -> str:
        return f"round {self.round}, check {self.check}: {self.cause}"


class Verdict(Document):
    """The result of an audit. It stops at the first fault, since every later round builds on that one.

    `rounds` counts the rounds in which no check failed, up to `last_round`. Those in `overturned` are no part of the
    model, and are not replayed. `skipped` gives the reason for each check that could not run, and `unreplayed` the
    rounds in which one could not. `lacking` is one of those reasons that the caller could remove.
    """

    rounds: int
    last_round: int
    overturned: list[int]
    passed: list[str]
    skipped: dict[str, str]
    unreplayed: list[int] = []
    lacking: str | None = None
    fault: Fault | None
    head: str | None
    head_given: bool

    @property
    def verified(self) -> bool:
        """Whether every check ran and passed."""
        return self.fault is None and not self.skipped

    @property
    def exit_status(self) -> int:
        """0 if it verified, 1 if a check failed, and 3 if none failed but some were skipped."""
        if self.fault:
            return 1
        return 3 if self.skipped else 0

    def replayed(self, round: int) -> bool:
        """Whether every check of a standing round ran and passed."""
        return round <= self.last_round and round not in self.unreplayed


class VerificationFailed(Failure):
    """An audit found a fault. `verdict` says which."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(f"verification failed at {verdict.fault}")
        self.verdict = verdict
