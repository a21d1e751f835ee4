"""Has a Ray cluster do the nodes' training. Keys, signatures and the chain stay in this process."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedledger.aggregator.round_loop import Aggregator
from fedledger.config.schema import Config
from fedledger.contracts.indexer import RoundState
from fedledger.errors import Failure
from fedledger.node.outbox import Outbox
from fedledger.node.participant import Participant
from fedledger.protocol.abstention import Abstention
from fedledger.protocol.agreement import Agreement
from fedledger.protocol.layout import Weights
from fedledger.protocol.node_metadata import Moments, NodeMetadata
from fedledger.protocol.update import Update
from fedledger.simulation.abstention_log import AbstentionLog, Reply
from fedledger.simulation.backends.ray_cluster import Cluster
from fedledger.simulation.keyring import Keyring, account
from fedledger.storage.run_directory import RunDirectory
from fedledger.training.task import Task
from fedledger.training.trainer import Trainer

log = logging.getLogger(__name__)

Trained = tuple[Update, NodeMetadata | None]


@dataclass(frozen=True)
class _RemoteProject:
    config: Path
    agreement: Agreement
    frozen: Weights
    run: str


# In each of Ray's worker processes, so that a data set is built once there.
_trainers: dict[str, tuple[Config, Trainer]] = {}


def _turn(project: _RemoteProject, weights: Weights, pooled: Moments | None, node: int, round: int) -> Trained | Reply:
    """Each machine runs its own copy of the project, which must lie at the same path."""
    try:
        if project.run not in _trainers:
            project.agreement.require(config := Config.load(project.config))
            _trainers[project.run] = config, Trainer(Task(config), project.agreement.layout, _own(project.frozen))
    except Failure as error:
        return Reply.of(error, fatal=True)
    config, trainer = _trainers[project.run]
    try:
        return trainer.turn(node, config.data_of(node), round, _own(weights), pooled)
    except Failure as abstain_reason:
        return Reply.of(abstain_reason)


def _own(weights: Weights) -> Weights:
    """Ray's arrays are read-only, which torch does not take."""
    return {name: array.copy() for name, array in weights.items()}


class _Elsewhere(Trainer):
    result: Trained | Reply

    def turn(self, *_: Any) -> Trained:
        if isinstance(self.result, Reply):
            raise Abstention(self.result.cause)
        return self.result


class RayBackend:
    def __init__(self, config: Config, cluster: Cluster, ray: Any) -> None:
        self._config = config
        self._ray = ray
        self._submit = cluster.remote(ray, _turn)

    def start(self, aggregator: Aggregator, folder: RunDirectory, url: str) -> None:
        verified_store, task = aggregator.verified_store, aggregator.task
        self._aggregator, self._keys = aggregator, Keyring.of(folder).nodes
        self._abstention_log = AbstentionLog(self._config.terms.nodes, trained=aggregator.ledger.tip > 0)
        self._trainer = _Elsewhere(task, verified_store.agreement.layout, verified_store.frozen)
        self._participant = Participant(task, verified_store, Outbox.of(folder.private, verified_store), self._trainer)
        run = verified_store.ledger.federation.domain.name
        self._project = self._ray.put(
            _RemoteProject(self._config.path, verified_store.agreement, verified_store.frozen, run)
        )

    def gather(self, round: RoundState) -> None:
        """The turns that are left miss the deadline once none has come back for that long."""
        ray, verified_store, inbox = self._ray, self._aggregator.verified_store, self._aggregator.inbox
        given = self._project, ray.put(verified_store.model(round.parent)), verified_store.features()
        waiting = sorted(set(round.selected) - inbox.submissions(round).keys())
        turns = {self._submit(*given, node, round.number): node for node in waiting}
        while turns and (done := ray.wait(list(turns), timeout=self._config.terms.deadline_seconds)[0]):
            try:
                result = ray.get(done[0])
            except ray.exceptions.RayError as error:
                result = Reply(abstain_reason=f"the cluster kept losing its turn ({type(error).__name__})")
            node, self._trainer.result = turns.pop(done[0]), result
            self._abstention_log.hear(round.number, node, result if isinstance(result, Reply) else Reply())
            submission = self._participant.submission(account(self._keys[node]), node, None, round.number).submission
            inbox.accept(round.number, self._aggregator.ledger.nodes[node], submission.encode())
        for turn, node in turns.items():
            log.warning("round %d: node %d missed the deadline", round.number, node)
            ray.cancel(turn, force=True)
        self._abstention_log.require_training()

    def stop(self) -> None:
        pass
