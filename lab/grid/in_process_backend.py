"""Hosts a cell's nodes in its own process, the players last, so that an attack may know the honest updates."""

from functools import partial
from pathlib import Path

from fedledger.aggregator.round_loop import Aggregator
from fedledger.contracts.indexer import RoundState
from fedledger.contracts.verified_store import VerifiedStore
from fedledger.errors import BadInput, TaskFault
from fedledger.lab.attacks.attack import Attack, AttackerSet, Scene
from fedledger.lab.attacks.own import played
from fedledger.lab.grid.turns import SharedTurns
from fedledger.node.outbox import Outbox
from fedledger.node.participant import Participant
from fedledger.protocol.layout import Weights
from fedledger.protocol.node_metadata import Moments
from fedledger.protocol.update import Update
from fedledger.simulation.keyring import Keyring, account
from fedledger.storage.run_directory import RunDirectory
from fedledger.training.trainer import Trainer


class _Attackers(Trainer):
    """An ordinary trainer, except in the players' turns while the attack is on."""

    scene: Scene

    def __init__(
        self, attack: Attack, cast: AttackerSet, verified_store: VerifiedStore, turns: SharedTurns | None
    ) -> None:
        super().__init__(cast.task, verified_store.agreement.layout, verified_store.frozen)
        self._attack = attack
        self._turns = turns

    def train(
        self, index: int, data: Path | None, round: int, weights: Weights, moments: Moments | None = None
    ) -> Update:
        if index not in self.scene.cast.players or not self._attack.acts_in(round):
            verified_store, honestly = (
                self.scene.verified_store,
                partial(super().train, index, data, round, weights, moments),
            )
            model = verified_store.ledger.model_hash(verified_store.parent(round))
            return self._turns.take(index, round, model, honestly) if self._turns else honestly()
        return Update.of_parameters(self._layout, played(self._attack, self.scene, index))


class InProcessBackend:
    def __init__(self, attack: Attack, cast: AttackerSet, turns: SharedTurns | None = None) -> None:
        self._attack = attack
        self._turns = turns
        self._cast = cast

    def start(self, aggregator: Aggregator, folder: RunDirectory, url: str) -> None:
        verified_store = aggregator.verified_store
        self._aggregator, self._keys = aggregator, [account(key) for key in Keyring.of(folder).nodes]
        self._trainer = _Attackers(self._attack, self._cast, verified_store, self._turns)
        self._participant = Participant(
            self._cast.task, verified_store, Outbox.of(folder.private, verified_store), self._trainer
        )

    def gather(self, round: RoundState) -> None:
        cast, aggregator = self._cast, self._aggregator
        scene = self._trainer.scene = Scene(cast, self._trainer, aggregator.verified_store, round.number)
        for node in sorted(round.selected, key=lambda node: node in cast.players):
            turn = self._participant.submission(self._keys[node], node, cast.task.config.data_of(node), round.number)
            # In an experiment, a node that fails would only skew the figures.
            if isinstance(turn.abstain_reason, BadInput | TaskFault):
                raise turn.abstain_reason
            aggregator.inbox.accept(round.number, aggregator.ledger.nodes[node], turn.submission.encode())
            if turn.submission.update and node not in cast.players:
                scene.honest.append(turn.submission.update.parameters(aggregator.verified_store.agreement.layout))

    def stop(self) -> None:
        pass
