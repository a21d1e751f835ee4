"""A node's part in a round, and the reason if its update did not count."""

from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from itertools import groupby
from typing import Self

from pydantic import Field

from fedledger.protocol.abstention import Cause
from fedledger.protocol.document import Document
from fedledger.reporting.rows import one_line

_MOST_SPANS = 40


class Turnout(StrEnum):
    """A node's part in a round, from the least grave to the gravest."""

    NOT_SELECTED = "not selected"
    NOT_JOINED = "not taking part"
    INCLUDED = "included"
    UNUSED = "unused"
    ABSTAINED = "abstained"
    MISSING = "no answer"
    LEFT_OUT = "left out"
    SUSPENDED = "suspended"


class Reason(Document):
    """Why a node did not shape a round's model. `source` names the screen, the rule or the cause, if that is known."""

    turnout: Turnout
    source: str = Field(default="", max_length=1000)
    text: str = Field(max_length=10_000)

    @classmethod
    def of_cause(cls, cause: Cause) -> Self:
        """The reason of a node that abstained."""
        text = f"Cause: {cause.sentence}. What to do: {cause.remedy}."
        return cls(turnout=Turnout.ABSTAINED, source=cause.value, text=text)

    @property
    def label(self) -> str:
        """The reason in a few words, as in `left out by the poisoning screen`."""
        named = self.turnout is Turnout.LEFT_OUT and self.source
        return f"{self.turnout} by {self.source}" if named else str(self.turnout)

    def __str__(self) -> str:
        return f"{self.label}. {self.text}"


class OwnReasons(Document):
    """What the aggregator tells one node about the rounds that it did not shape."""

    reasons: dict[int, Reason]


class Absence(Document):
    """The rounds that one node missed for one reason. The reason's figures are those of the last of them."""

    rounds: list[int]
    reason: Reason

    def __str__(self) -> str:
        label = self.reason.label
        measured = self.reason.turnout is Turnout.LEFT_OUT and self.reason.source and len(self.rounds) > 1
        latest = f"As of round {self.rounds[-1]}: " if measured else ""
        return f"{label[0].upper()}{label[1:]} in {rounds_in_words(self.rounds)}. {latest}{self.reason.text}"


def grouped(reasons: Mapping[int, Reason]) -> list[Absence]:
    """One node's reasons, which are given by round, gathered by their source."""
    rounds: dict[tuple[Turnout, str], list[int]] = {}
    for number, reason in sorted(reasons.items()):
        rounds.setdefault((reason.turnout, reason.source), []).append(number)
    return [Absence(rounds=own, reason=reasons[own[-1]]) for own in rounds.values()]


def spans(numbers: Iterable[int]) -> str:
    """Ascending numbers in words, as in `1 to 4, 7`. A long list is cut short."""
    consecutive = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in run] for _, run in consecutive]
    words = [f"{run[0]} to {run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs[:_MOST_SPANS]]
    rest = sum(map(len, runs[_MOST_SPANS:]))
    return (", ".join(words) or "none") + (f" and {rest} more" if rest else "")


def rounds_in_words(numbers: Sequence[int]) -> str:
    """Round numbers in words, as in `round 3` or `rounds 3 to 5`."""
    return f"round{'' if len(numbers) == 1 else 's'} {spans(numbers)}"


def node_label(index: int, name: str | None) -> str:
    """A node's index and name, as in `node 2 (Zürich)`."""
    return f"node {index} ({one_line(name)})" if name else f"node {index}"
