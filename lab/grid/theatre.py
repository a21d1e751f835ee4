"""Hosts a cell's nodes in its own process, the players last, so that an attack may know the honest updates."""

from functools import partial
from pathlib import Path

from fedledger.aggregator.loop import Aggregator
from fedledger.contracts.archive import Archive
from fedledger.contracts.folding import RoundTrail
from fedledger.errors import BadInput, TaskFault
from fedledger.folder import Folder
from fedledger.lab.attacks.attack import Attack, Cast, Scene
from fedledger.lab.attacks.own import played
from fedledger.lab.federation.keyring import Keyring, account
from fedledger.lab.grid.turns import SharedTurns
from fedledger.layout import Weights
from fedledger.learning.training import Trainer
from fedledger.node.outbox import Outbox
from fedledger.node.participant import Participant
from fedledger.notes import Moments
from fedledger.update import Update


class _Players(Trainer):
    """An ordinary trainer, except in the players' turns while the attack is on."""

    scene: Scene

    def __init__(self, attack: Attack, cast: Cast, archive: Archive, turns: SharedTurns | None) -> None:
        super().__init__(cast.task, archive.agreement.layout, archive.frozen)
        self._attack = attack
        self._turns = turns

    def train(
        self, index: int, data: Path | None, round: int, weights: Weights, moments: Moments | None = None
    ) -> Update:
        if index not in self.scene.cast.players or not self._attack.acts_in(round):
            archive, honestly = self.scene.archive, partial(super().train, index, data, round, weights, moments)
            model = archive.trail.model_hash(archive.parent(round))
            return self._turns.take(index, round, model, honestly) if self._turns else honestly()
        return Update.of_parameters(self._layout, played(self._attack, self.scene, index))


class Theatre:
    def __init__(self, attack: Attack, cast: Cast, turns: SharedTurns | None = None) -> None:
        self._attack = attack
        self._turns = turns
        self._cast = cast

    def brief(self, aggregator: Aggregator, folder: Folder, url: str) -> None:
        archive = aggregator.archive
        self._aggregator, self._keys = aggregator, [account(key) for key in Keyring.of(folder).nodes]
        self._trainer = _Players(self._attack, self._cast, archive, self._turns)
        self._participant = Participant(self._cast.task, archive, Outbox.of(folder.private, archive), self._trainer)

    def gather(self, round: RoundTrail) -> None:
        cast, aggregator = self._cast, self._aggregator
        scene = self._trainer.scene = Scene(cast, self._trainer, aggregator.archive, round.number)
        for node in sorted(round.selected, key=lambda node: node in cast.players):
            turn = self._participant.answer(self._keys[node], node, cast.task.config.data_of(node), round.number)
            # In an experiment, a node that fails would only skew the figures.
            if isinstance(turn.excuse, BadInput | TaskFault):
                raise turn.excuse
            aggregator.inbox.accept(round.number, aggregator.trail.nodes[node], turn.answer.encode())
            if turn.answer.update and node not in cast.players:
                scene.honest.append(turn.answer.update.parameters(aggregator.archive.agreement.layout))

    def stop(self) -> None:
        pass
