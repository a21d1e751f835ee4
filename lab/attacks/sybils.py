"""One party behind several identities, and one that tries to make an honest node look so."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from fedledger.lab.attacks.attack import Attack, Scene
from fedledger.protocol.layout import Array
from fedledger.protocol.round_record import Offence
from fedledger.training.task import Examples


class Clones(Attack):
    """All send one update, each with its own noise if any (Fung 2020)."""

    offence: ClassVar[Offence | None] = Offence.SYBIL

    noise: float = Field(default=0.0, ge=0, description="use the noise's norm over the update's, such as 0.3")

    def change(self, scene: Scene, node: int) -> Array:
        first = scene.cast.players[0]
        if first not in scene.played:
            scene.played[first] = scene.train(first)
        return scene.played[first] + self.noise * float(np.sqrt(np.mean(scene.played[first] ** 2))) * scene.noise(node)


class NoisySybils(Clones):
    """All send one update under far more noise than privacy would ask for, to stall training (Jiang 2021)."""

    noise: float = Field(default=100.0, ge=0, description="use the noise's norm over the update's, such as 100.0")


class Reshuffled(Attack):
    """All train on one data set, each in its own order (Fung 2020)."""

    offence: ClassVar[Offence | None] = Offence.SYBIL

    def poison(self, scene: Scene, node: int) -> Examples:
        return scene.data(scene.cast.players[0])


class DisjointParts(Reshuffled):
    """Knows that our screen looks for shared examples, and gives each identity its own part of one data set."""

    def poison(self, scene: Scene, node: int) -> Examples:
        players, (inputs, labels) = scene.cast.players, super().poison(scene, node)
        own = slice(players.index(node), None, len(players))
        return inputs[own], labels[own]


class Framing(Attack):
    """Knows our sybil screen and an honest node's earlier updates, and sends their mean to seem its double."""

    memory: int = Field(default=1, ge=1, description="use how many earlier updates it averages, 1 or more")

    def change(self, scene: Scene, node: int) -> Array:
        verified_store, victim = scene.verified_store, scene.cast.victim
        # Each player takes another span, or they would be each other's clones.
        turns = verified_store.turns(victim)[-self.memory - scene.cast.players.index(node) :]
        earlier = [
            it.parameters(verified_store.agreement.layout)
            for turn in turns
            if (it := verified_store.update(turn, victim))
        ]
        return np.mean(earlier, axis=0) if earlier else scene.train(node)
