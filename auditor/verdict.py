"""The result of an audit."""

from fedledger.document import Document
from fedledger.errors import Failure

PRUNED = "the aggregator has pruned updates of rounds that can no longer be challenged"


class Fault(Document):
    """Round 0 stands for the agreement and the starting model. The aggregator answers for a fault `of_a_round`."""

    round: int
    check: str
    cause: str
    of_a_round: bool

    def __str__(self) -> str:
        return f"round {self.round}, check {self.check}: {self.cause}"


class Verdict(Document):
    """The audit stops at the first fault, since every later round builds on that one.

    `rounds` counts the rounds that passed, up to `last_round`. Those in `overturned` are no part of the model, and are
    not replayed. `skipped` gives the reason for each check that could not run.
    """

    rounds: int
    last_round: int
    overturned: list[int]
    passed: list[str]
    skipped: dict[str, str]
    fault: Fault | None
    head: str | None
    head_given: bool

    @property
    def verified(self) -> bool:
        return self.fault is None and not self.skipped

    def require_whole(self, purpose: str) -> None:
        """As whole as any auditor's replay can be."""
        if lacking := [f"{name} {why}" for name, why in self.skipped.items() if name != "inventory" and why != PRUNED]:
            raise Failure(f"no {purpose} without a whole replay: the check {lacking[0]}")


class VerificationFailed(Failure):
    def __init__(self, verdict: Verdict) -> None:
        super().__init__(f"verification failed at {verdict.fault}")
        self.verdict = verdict
