"""Where a federation stands now, as `fedledger status` shows it. Reading it imports nothing that is slow to load."""

from datetime import datetime
from enum import StrEnum

from fedledger.protocol.document import Document
from fedledger.reporting.absence import Reason


class RunPhase(StrEnum):
    """What a federation is doing."""

    ENROLLING = "enrolling"
    WAITING = "waiting"
    TRAINING = "training"
    HALTED = "halted"
    FINISHED = "finished"


class SiteState(StrEnum):
    """What a site is doing.

    It is `training` while the open round has selected it and has no commitment of it, and `not consenting` while it
    has not accepted the terms or the officials in force.
    """

    NOT_ENROLLED = "not enrolled"
    ENROLLED = "enrolled"
    ADMITTED = "admitted"
    ACTIVE = "active"
    NOT_CONSENTING = "not consenting"
    TRAINING = "training"
    ANSWERED = "answered"
    SUSPENDED = "suspended"
    BANNED = "banned"
    LEFT = "left"


class SiteStatus(Document):
    """One site. `last_round` is the last that it answered, and `last_heard` when the chain recorded that round.

    `last_reason` says why it did not count in `last_reason_round`, the last standing round that it did not shape.
    `accepts_proposal` is its answer to the proposed amendment, if it has given one.
    """

    index: int
    name: str | None = None
    state: SiteState
    last_round: int | None = None
    last_heard: datetime | None = None
    last_reason_round: int | None = None
    last_reason: Reason | None = None
    accepts_proposal: bool | None = None


class FederationStatus(Document):
    """The whole federation as of a moment.

    `round` is the open round, or else the last. `trained` of the agreed `rounds` are done, and most auditors have
    approved those up to `approved`. `metrics` are the test metrics after `metrics_round`. `waiting_for` is what holds
    the federation up, and `warning` says why all this may be out of date or incomplete. `proposal` is the hash of an
    amendment that is proposed and not yet adopted.
    """

    as_of: datetime
    contract: str | None = None
    phase: RunPhase
    waiting_for: str | None = None
    round: int = 0
    deadline: datetime | None = None
    trained: int = 0
    rounds: int | None = None
    approved: int = 0
    epsilon: float | None = None
    metrics_round: int | None = None
    metrics: dict[str, float | None] = {}
    proposal: str | None = None
    sites: list[SiteStatus] = []
    warning: str | None = None
