"""A user's own attack: a subclass of `Attack`, or `function(scene, node, **settings)`, which gives the update."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from fedledger.config.loading import check_settings
from fedledger.config.methods import Method
from fedledger.errors import BadInput
from fedledger.lab.attacks import ATTACKS
from fedledger.lab.attacks.attack import Attack, Scene
from fedledger.protocol.layout import Array
from fedledger.user_code.loading import users_code


class _Function(Attack):
    function: Callable[[Scene, int], Any]

    def change(self, scene: Scene, node: int) -> Array:
        return np.asarray(self.function(scene, node))


def attack_of(method: Method, folder: Path) -> Attack:
    """Builds a built-in attack, or the user's own from a file in `folder`."""
    if not method.file:
        return method.build(ATTACKS, "attacks")
    own = method.own(folder, "attacks")
    if isinstance(own, type) and issubclass(own, Attack):
        return method.build({method.use: own}, "attacks")
    timing = {key: value for key, value in method.settings.items() if key in Attack.model_fields}
    rest = Method(use=method.use, **{key: value for key, value in method.settings.items() if key not in timing})
    function = rest.function(folder, "attacks", ("scene", "node"))
    return check_settings(timing | {"function": function}, _Function, f"attacks: {method.use}")


def checked_change(attack: Attack, scene: Scene, node: int) -> Array:
    """Runs an attack for one node, and refuses a result of the wrong shape."""
    with users_code("the attack"):
        change = np.asarray(attack.change(scene, node), np.float32)
    if change.shape != (scene.verified_store.agreement.layout.parameter_size,):
        raise BadInput("attacks: one must give a vector as long as that of scene.train(node)")
    return change
