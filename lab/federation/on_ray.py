"""Has a Ray cluster do the nodes' training. Keys, signatures and the chain stay in this process."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedledger.abstention import Abstention
from fedledger.aggregator.loop import Aggregator
from fedledger.agreement import Agreement
from fedledger.config import Config
from fedledger.contracts.folding import RoundTrail
from fedledger.errors import Failure
from fedledger.folder import Folder
from fedledger.lab.federation.cluster import Cluster
from fedledger.lab.federation.excuses import Excuses, Reply
from fedledger.lab.federation.keyring import Keyring, account
from fedledger.layout import Weights
from fedledger.learning.task import Task
from fedledger.learning.training import Trainer
from fedledger.node.outbox import Outbox
from fedledger.node.participant import Participant
from fedledger.notes import Moments, Notes
from fedledger.update import Update

log = logging.getLogger(__name__)

Trained = tuple[Update, Notes | None]


@dataclass(frozen=True)
class _Project:
    config: Path
    agreement: Agreement
    frozen: Weights
    run: str


# In each of Ray's worker processes, so that a data set is built once there.
_trainers: dict[str, tuple[Config, Trainer]] = {}


def _turn(project: _Project, weights: Weights, pooled: Moments | None, node: int, round: int) -> Trained | Reply:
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
    except Failure as excuse:
        return Reply.of(excuse)


def _own(weights: Weights) -> Weights:
    """Ray's arrays are read-only, which torch does not take."""
    return {name: array.copy() for name, array in weights.items()}


class _Elsewhere(Trainer):
    result: Trained | Reply

    def turn(self, *_: Any) -> Trained:
        if isinstance(self.result, Reply):
            raise Abstention(self.result.cause)
        return self.result


class RayHost:
    def __init__(self, config: Config, cluster: Cluster, ray: Any) -> None:
        self._config = config
        self._ray = ray
        self._submit = cluster.remote(ray, _turn)

    def brief(self, aggregator: Aggregator, folder: Folder, url: str) -> None:
        archive, task = aggregator.archive, aggregator.task
        self._aggregator, self._keys = aggregator, Keyring.of(folder).nodes
        self._excuses = Excuses(self._config.terms.nodes, trained=aggregator.trail.tip > 0)
        self._trainer = _Elsewhere(task, archive.agreement.layout, archive.frozen)
        self._participant = Participant(task, archive, Outbox.of(folder.private, archive), self._trainer)
        run = archive.trail.federation.domain.name
        self._project = self._ray.put(_Project(self._config.path, archive.agreement, archive.frozen, run))

    def gather(self, round: RoundTrail) -> None:
        """The turns that are left miss the deadline once none has come back for that long."""
        ray, archive, inbox = self._ray, self._aggregator.archive, self._aggregator.inbox
        given = self._project, ray.put(archive.model(round.parent)), archive.features()
        waiting = sorted(set(round.selected) - inbox.answers(round).keys())
        turns = {self._submit(*given, node, round.number): node for node in waiting}
        while turns and (done := ray.wait(list(turns), timeout=self._config.terms.deadline_seconds)[0]):
            try:
                result = ray.get(done[0])
            except ray.exceptions.RayError as error:
                result = Reply(excuse=f"the cluster kept losing its turn ({type(error).__name__})")
            node, self._trainer.result = turns.pop(done[0]), result
            self._excuses.hear(round.number, node, result if isinstance(result, Reply) else Reply())
            answer = self._participant.answer(account(self._keys[node]), node, None, round.number).answer
            inbox.accept(round.number, self._aggregator.trail.nodes[node], answer.encode())
        for turn, node in turns.items():
            log.warning("round %d: node %d missed the deadline", round.number, node)
            ray.cancel(turn, force=True)
        self._excuses.require_training()

    def stop(self) -> None:
        pass
