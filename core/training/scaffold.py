"""SCAFFOLD (Karimireddy 2020): control variates that cancel each site's drift from the others.

The paper's second option corrects each local step by c - c_i, and sends the change in c_i beside the update. Under
the mean, that difference moves by (global model - site's model) / steps, which the site can work out alone. So nothing
more is sent here, as in Scaffnew (Mishchenko 2022), and updates and their audit stay as they are.
"""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from fedledger.protocol.layout import Weights
from fedledger.training import state_dict
from fedledger.training.local_loop import ParameterGroups

# The share of its correction that a site keeps from one turn to the next. The sites' corrections cancel under the
# plain mean alone, and without this a clipped or excluded update would bias every later round.
_KEPT = 0.9


class Scaffold:
    """One turn's corrections. They move the weights after each step, so they work with any optimiser.

    `kept` is what `state` gave in the site's last turn, and `outcome` the global model that came of that turn, if the
    site's update was part of it. `rate_share` is the round's share of the full learning rate.
    """

    def __init__(
        self, model: nn.Module, shared: set[str], kept: dict[str, Any], outcome: Weights | None, rate_share: float
    ) -> None:
        tensors = state_dict.tensors(model)
        self._parameters = {name: tensor for name, tensor in tensors.items() if name in shared}
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        self._rate_share = rate_share
        self._steps = Counter[str]()
        self._corrections: dict[str, Tensor] = {}
        for name, (correction, trained, steps) in kept.items():
            correction = _KEPT * correction
            if outcome is not None and steps:
                correction += (torch.tensor(outcome[name]) - trained) / steps
            self._corrections[name] = correction.to(self._parameters[name].device)

    @torch.no_grad()
    def correct(self, groups: ParameterGroups) -> None:
        """Corrects the parameters that an optimiser has just stepped."""
        for group in groups:
            for parameter in group["params"]:
                name = self._names.get(id(parameter))
                if name is None:
                    continue
                self._steps[name] += 1
                if name in self._corrections:
                    parameter.add_(self._corrections[name], alpha=self._rate_share)

    def state(self) -> dict[str, Any]:
        """For each parameter: its correction of one step at the full rate, its trained value, and its steps."""
        state = {}
        for name, parameter in self._parameters.items():
            trained = torch.from_numpy(state_dict.master(parameter))
            correction = self._corrections.get(name, torch.zeros_like(trained))
            state[name] = correction, trained, self._steps[name] * self._rate_share
        return state
