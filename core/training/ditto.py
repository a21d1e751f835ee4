"""Ditto (Li 2021): each site also trains a personal model, which a proximal term pulls towards the shared one."""

import torch
from torch import nn

from fedledger.protocol.layout import Weights
from fedledger.training import state_dict
from fedledger.training.local_loop import ParameterGroups


class DittoPull:
    """The term `strength` / 2 * |personal - shared|^2, as a proximal step after each step of any optimiser.

    Under plain SGD that has the same fixed point as adding the term's gradient, and it is stable at any strength.
    """

    def __init__(self, personal: nn.Module, shared: Weights, strength: float) -> None:
        self._strength = strength
        self._anchors = {
            id(tensor): torch.tensor(shared[name]).to(tensor)
            for name, tensor in state_dict.tensors(personal).items()
            if name in shared and isinstance(tensor, nn.Parameter)
        }

    @torch.no_grad()
    def pull(self, groups: ParameterGroups) -> None:
        """Pulls the parameters that an optimiser has just stepped."""
        for group in groups:
            step = float(group.get("lr") or 0) * self._strength
            for parameter in group["params"]:
                if id(parameter) in self._anchors:
                    parameter.lerp_(self._anchors[id(parameter)], step / (1 + step))
