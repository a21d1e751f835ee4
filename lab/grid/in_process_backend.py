"""Hosts a cell's nodes in its own process, the attackers last, so that an attack may know the honest updates."""

from functools import partial
from pathlib import Path

from fedledger.aggregator.round_loop import Aggregator
from fedledger.contracts.indexer import RoundState
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.errors import BadInput, TaskFault
from fedledger.lab.attacks.attack import Attack, AttackerSet, Scene
from fedledger.lab.attacks.own import checked_change
from fedledger.lab.grid.update_cache import UpdateCache
from fedledger.node.outbox import Outbox
from fedledger.node.participant import Participant
from fedledger.protocol.layout import Weights
from fedledger.protocol.node_metadata import Moments
from fedledger.protocol.update import Update
from fedledger.simulation.keyring import Keyring, account
from fedledger.storage.run_directory import RunDirectory
from fedledger.training.trainer import Trainer


class AttackingTrainer(Trainer):
    """An ordinary trainer, except for the attackers while the attack is on."""

    scene: Scene

    def __init__(
        self, attack: Attack, attackers: AttackerSet, verified_store: VerifiedStore, cache: UpdateCache | None
    ) -> None:
        super().__init__(attackers.task, verified_store.agreement.layout, verified_store.frozen)
        self._attack = attack
        # A cached update would leave the site's state as it was.
        self._cache = None if attackers.task.terms.training.keeps_state else cache

    def train(
        self, index: int, data: Path | None, round: int, weights: Weights, moments: Moments | None = None
    ) -> Update:
        if index in self.scene.cast.nodes and self._attack.acts_in(round):
            return Update.of_parameters(self._layout, checked_change(self._attack, self.scene, index))
        train_honestly = partial(super().train, index, data, round, weights, moments)
        if self._cache is None:
            return train_honestly()
        verified_store = self.scene.verified_store
        model = verified_store.ledger.model_hash(verified_store.parent(round))
        return self._cache.take(index, round, model, train_honestly)


class InProcessBackend:
    """Runs every node in the aggregator's process, some of them as attackers."""

    def __init__(self, attack: Attack, attackers: AttackerSet, cache: UpdateCache | None = None) -> None:
        self._attack = attack
        self._cache = cache
        self._attackers = attackers

    def start(self, aggregator: Aggregator, folder: RunDirectory, url: str) -> None:
        """Builds the nodes, with the keys of the run's folder."""
        verified_store = aggregator.verified_store
        self._aggregator, self._keys = aggregator, [account(key) for key in Keyring.of(folder).nodes]
        self._trainer = self.new_trainer(verified_store)
        self._participant = Participant(
            self._attackers.task, verified_store, Outbox.of(folder.private, verified_store), self._trainer
        )

    def new_trainer(self, verified_store: VerifiedStore) -> AttackingTrainer:
        """Returns what trains the nodes."""
        return AttackingTrainer(self._attack, self._attackers, verified_store, self._cache)

    def gather(self, round: RoundState) -> None:
        """Trains the round's nodes, and hands their submissions to the aggregator."""
        attackers, aggregator = self._attackers, self._aggregator
        scene = self._trainer.scene = Scene(attackers, self._trainer, aggregator.verified_store, round.number)
        for node in sorted(round.selected, key=lambda node: node in attackers.nodes):
            result = self._participant.submission(
                self._keys[node], node, attackers.task.config.data_of(node), round.number
            )
            # In an experiment, a node that fails would only skew the figures.
            if isinstance(result.abstain_reason, BadInput | TaskFault):
                raise result.abstain_reason
            aggregator.inbox.accept(round.number, aggregator.ledger.nodes[node], result.submission.encode())
            if result.submission.update and node not in attackers.nodes:
                scene.honest.append(result.submission.update.parameters(aggregator.verified_store.agreement.layout))

    def stop(self) -> None:
        """Does nothing, since no process was started."""
