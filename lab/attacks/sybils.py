"""Sybil attacks: one party behind several identities, and one that tries to make an honest node look so."""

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
        """Returns the first attacker's update, with this node's noise."""
        first = scene.cast.nodes[0]
        if first not in scene.shared:
            scene.shared[first] = scene.train(first)
        return scene.shared[first] + self.noise * float(np.sqrt(np.mean(scene.shared[first] ** 2))) * scene.noise(node)


class NoisySybils(Clones):
    """All send one update under far more noise than privacy would ask for, to stall training (Jiang 2021)."""

    noise: float = Field(default=100.0, ge=0, description="use the noise's norm over the update's, such as 100.0")


class Reshuffled(Attack):
    """All train on one data set, each in its own order (Fung 2020)."""

    offence: ClassVar[Offence | None] = Offence.SYBIL

    def poison(self, scene: Scene, node: int) -> Examples:
        """Returns the first attacker's data."""
        return scene.data(scene.cast.nodes[0])


class DisjointParts(Reshuffled):
    """Knows that our screen looks for shared examples, and gives each identity its own part of one data set."""

    def poison(self, scene: Scene, node: int) -> Examples:
        """Returns this identity's part of the first attacker's data."""
        attackers, (inputs, labels) = scene.cast.nodes, super().poison(scene, node)
        own = slice(attackers.index(node), None, len(attackers))
        return inputs[own], labels[own]


class Framing(Attack):
    """Knows our sybil screen and an honest node's earlier updates, and sends their mean to seem its double."""

    memory: int = Field(default=1, ge=1, description="use how many earlier updates it averages, 1 or more")

    def change(self, scene: Scene, node: int) -> Array:
        """Returns the mean of the victim's last updates."""
        verified_store, victim = scene.verified_store, scene.cast.victim
        # Each attacker takes another span, or they would be each other's clones.
        rounds = verified_store.turns(victim)[-self.memory - scene.cast.nodes.index(node) :]
        updates = (verified_store.update(round, victim) for round in rounds)
        earlier = [update.parameters(verified_store.agreement.layout) for update in updates if update]
        return np.mean(earlier, axis=0) if earlier else scene.train(node)
