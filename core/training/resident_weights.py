"""Keeps the global model and the frozen weights on a GPU, so that each crosses to it once and not for every turn."""

import torch
from torch import Tensor, nn

from fedledger.protocol.layout import Array, Weights
from fedledger.training import state_dict
from fedledger.training.weight_change import marks_of


class ResidentWeights:
    """Loads weights into one model, again and again. Arrays are known by identity, so none may be changed in place.

    A trainable tensor is restored from a copy on the device. A frozen one has no such copy, since a large model may
    fit only once; it is loaded again only if it has been written to.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._arrays: dict[str, Array] = {}
        self._copies: dict[str, Tensor] = {}
        self._marks: dict[str, tuple[int, int, int]] = {}

    @torch.no_grad()
    def load(self, weights: Weights) -> None:
        """Has the effect of `state_dict.load`."""
        state = state_dict.tensors(self._model)
        frozen = {name: tensor for name, tensor in state.items() if name in weights and state_dict.is_frozen(tensor)}
        written = {name for name, mark in marks_of(frozen).items() if mark != self._marks.get(name)}
        sent = {
            name: array for name, array in weights.items() if self._arrays.get(name) is not array or name in written
        }
        state_dict.load(self._model, sent)
        for name in weights.keys() - frozen.keys():
            if name in sent:
                self._copies[name] = state[name].clone()
            else:
                state[name].copy_(self._copies[name])
        self._arrays |= sent
        self._marks |= marks_of({name: frozen[name] for name in frozen.keys() & sent.keys()})
