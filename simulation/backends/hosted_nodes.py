"""What every backend needs in order to answer for the nodes that it hosts."""

from typing import TYPE_CHECKING

from eth_account.signers.local import LocalAccount

from fedledger.contracts.indexer import RoundState
from fedledger.node.outbox import Outbox
from fedledger.simulation.abstention_log import AbstentionLog, Reply
from fedledger.simulation.keyring import Keyring, account
from fedledger.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from fedledger.aggregator.round_loop import Aggregator


class HostedNodes:
    """A run's nodes as the aggregator's process sees them: their keys, their outbox and their way to the inbox."""

    def __init__(self, aggregator: "Aggregator", folder: RunDirectory) -> None:
        self._aggregator = aggregator
        self._keys = Keyring.of(folder).nodes
        self.outbox = Outbox.of(folder.private, aggregator.verified_store)
        self.abstentions = AbstentionLog(len(self._keys), trained=aggregator.ledger.tip > 0)

    def key(self, node: int) -> LocalAccount:
        """A node's signing key."""
        return account(self._keys[node])

    def waiting(self, round: RoundState) -> list[int]:
        """The selected nodes whose submissions the aggregator lacks."""
        return sorted(set(round.selected) - self._aggregator.inbox.submissions(round).keys())

    def deliver(self, round: RoundState, node: int, reply: Reply) -> None:
        """Hands the submission in a node's outbox to the aggregator, and logs any abstention."""
        written = self.outbox.path(node, round.number)
        self._aggregator.inbox.accept(round.number, self._aggregator.ledger.nodes[node], written.read_bytes(), written)
        self.abstentions.hear(round.number, node, reply)
