"""Hosts every node in the aggregator's process, for algorithms whose work is all done in the round's exchange."""

from typing import TYPE_CHECKING

from fedledger.contracts.indexer import RoundState
from fedledger.node.participant import Participant
from fedledger.simulation.abstention_log import Reply
from fedledger.simulation.backends.hosted_nodes import HostedNodes
from fedledger.storage.run_directory import RunDirectory

if TYPE_CHECKING:
    from fedledger.aggregator.round_loop import Aggregator


class SingleProcessBackend:
    """A `NodeBackend` with no workers. All that is left for a node's turn is to sign what it said."""

    def start(self, aggregator: "Aggregator", folder: RunDirectory, url: str) -> None:
        """Takes up the nodes' keys."""
        self._aggregator = aggregator
        self._nodes = HostedNodes(aggregator, folder)

    def gather(self, round: RoundState) -> None:
        """Has each selected node submit."""
        project = self._aggregator.task
        participant = Participant(project, self._aggregator.verified_store, self._nodes.outbox)
        for node in self._nodes.waiting(round):
            result = participant.submission(self._nodes.key(node), node, project.config.data_of(node), round.number)
            self._nodes.deliver(round, node, Reply.of(result.abstain_reason))

    def stop(self) -> None:
        """There is nothing to stop."""
