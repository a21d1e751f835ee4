"""What a node's turn takes from its earlier turns, and what it leaves for the next."""

from dataclasses import dataclass

from fedledger.protocol.layout import Weights
from fedledger.protocol.node_metadata import NodeMetadata
from fedledger.protocol.update import Update


@dataclass(frozen=True)
class TurnStart:
    """The site's state before a turn. With the round's model, the records and the seed, it fixes the turn.

    `state` is what the node's last turn left, and is empty before the first. `outcome` is the global model that the
    round of that last turn gave, if SCAFFOLD needs it and the node's update was part of it.
    """

    state: bytes = b""
    outcome: Weights | None = None


@dataclass(frozen=True)
class TurnResult:
    """What a turn gives. The update and the metadata go to the aggregator, and the state stays at the site."""

    update: Update
    metadata: NodeMetadata | None
    state: bytes = b""
