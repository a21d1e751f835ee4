"""From the weights that a turn starts with and those that it ends with to its quantised update.

On the CPU a fused kernel does that. On a GPU torch does, with the same bits, and only the 16-bit values leave the card.
"""

from collections.abc import Collection, Iterable

import numpy as np
import torch
from torch import Tensor, nn

from fedledger.kernels.quantise import UNENCODABLE, VALUE_BITS, quantise_into
from fedledger.protocol import layout as layouts
from fedledger.protocol.layout import CHUNK, Array, Layout, Weights
from fedledger.protocol.update import MAX_EXPONENT, MAX_VALUE, MIN_EXPONENT, Diverged, Update
from fedledger.training import devices, state_dict

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOAT_BIAS, _FRACTION_BITS = 127, 23


class Baseline:
    """A model's weights as its turn starts. Make it once `given` is loaded, and ask it once the model is trained.

    Half-precision weights start from a rounding of the master's, and their change is taken from there.
    """

    def __init__(self, layout: Layout, model: nn.Module, given: Weights) -> None:
        self._layout, self._model, self._given = layout, model, given
        state = state_dict.tensors(model)
        self._device = state[layout.tensors[0].name].device
        self._on_device = devices.keeps_weights(self._device)
        self._before = {
            tensor.name: state[tensor.name].detach().clone() if self._on_device else self._loaded(tensor.name, state)
            for tensor in layout.tensors
        }
        others = {name: tensor for name, tensor in state.items() if name not in self._before}
        self._marks = marks_of(others) if self._on_device else {}

    def has_changed(self, names: Collection[str]) -> bool:
        """Whether any of these tensors, which are no part of the layout, has other bits than it was given."""
        if not names:
            return False
        state = state_dict.tensors(self._model)
        marks = marks_of({name: state[name] for name in names}) if self._on_device else {}
        suspects = [name for name in names if name not in marks or marks[name] != self._marks[name]]
        return not all(torch.equal(_bits(state[name].cpu()), _bits(self._loaded(name, state))) for name in suspects)

    def has_moved(self) -> bool:
        """Whether training has changed any of the layout's parameters yet."""
        state = state_dict.tensors(self._model)
        names = (tensor.name for tensor in self._layout.tensors if tensor.role == "parameter")
        return not all(state[name].to(self._before[name].device).equal(self._before[name]) for name in names)

    def change(self) -> Array:
        """The model's change as one float32 vector on the host, for whatever must alter it before it is quantised."""
        state = state_dict.tensors(self._model)
        before = {name: state_dict.master(tensor, copy=False) for name, tensor in self._before.items()}
        after = {name: state_dict.master(state[name], copy=False) for name in before}
        return state_dict.change(self._layout, before, after)

    def update(self) -> Update:
        """The model's change, quantised. Raises `Diverged` if it cannot be."""
        layout, state = self._layout, state_dict.tensors(self._model)
        if self._on_device:
            changes = (_difference(tensor, self._before[tensor.name], state[tensor.name]) for tensor in layout.tensors)
            return quantise_on_device(layout, changes, self._device)
        update = Update(np.empty(layout.size, np.int16), np.empty(layout.chunks, np.int8))
        for tensor, values, chunks in layout.spans():
            old, new = self._before[tensor.name], state[tensor.name].detach()
            target = update.values[values], update.exponents[chunks], layout.starts[chunks.start : chunks.stop + 1]
            if tensor.role == "parameter" and old.dtype == new.dtype == torch.float32:
                quantise_into(*target, *(side.contiguous().numpy(force=True).reshape(-1) for side in (new, old)))
            else:
                quantise_into(*target, _difference(tensor, old, new).contiguous().numpy())
        return update

    def _loaded(self, name: str, state: dict[str, Tensor]) -> Tensor:
        """A given tensor on the host, as the model's own type holds it."""
        return torch.from_numpy(self._given[name]).to(state[name].dtype)


def quantise_on_device(layout: Layout, changes: Iterable[Tensor], device: torch.device) -> Update:
    """Quantises each tensor's float32 change where it lies, with the bits of `kernels.quantise`."""
    rows = torch.zeros(layout.chunks, CHUNK, dtype=torch.float32, device=device)
    for (tensor, _, chunks), change in zip(layout.spans(), changes, strict=True):
        rows[chunks].view(-1)[: tensor.size] = change
    peaks = torch.maximum(rows.amax(1), -rows.amin(1)).abs()
    if not bool((peaks < 2.0 ** (MAX_EXPONENT + VALUE_BITS)).all()):
        raise Diverged(UNENCODABLE)
    # Exponents are read from a float's bits and scales written as bits, since a device's frexp and pow may round.
    exponents = ((peaks.view(torch.int32) >> _FRACTION_BITS) - (_FLOAT_BIAS - 1) - VALUE_BITS).clamp(min=MIN_EXPONENT)
    scales = ((_FLOAT_BIAS - exponents) << _FRACTION_BITS).view(torch.float32)
    rounded = rows.mul_(scales[:, None]).round_().clamp_(-MAX_VALUE, MAX_VALUE).to(torch.int16)
    del rows
    packed = torch.cat([rounded[chunks].view(-1)[: tensor.size] for tensor, _, chunks in layout.spans()])
    values = torch.empty(layout.size, dtype=torch.int16, device="cpu", pin_memory=packed.is_cuda).copy_(packed)
    return Update(values.numpy(), exponents.to(torch.int8).cpu().numpy())


def marks_of(tensors: dict[str, Tensor]) -> dict[str, tuple[int, int, int]]:
    """For each tensor on a device, figures that any write to it changes, without a copy to the host.

    torch counts the writes to a tensor, but not those through `.data`, so the sum of its bits is taken too.
    """
    if not tensors:
        return {}
    device = next(iter(tensors.values())).device
    sums = torch.stack([_bits(tensor).sum().to(device) for tensor in tensors.values()]).tolist()
    pairs = zip(tensors.items(), sums, strict=True)
    return {name: (tensor.data_ptr(), tensor._version, total) for (name, tensor), total in pairs}


def _bits(tensor: Tensor) -> Tensor:
    real = _real(tensor)
    return real.view(_INTEGERS[real.element_size()])


def _real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()


def _difference(tensor: layouts.Tensor, old: Tensor, new: Tensor) -> Tensor:
    """One tensor's part of `state_dict.change`, on the device that holds `old`."""
    old, new = _real(old), _real(new.to(old.device))
    wide = torch.float64 if torch.float64 in (old.dtype, new.dtype) else torch.float32
    old, new = (side.to(torch.int64 if tensor.discrete else wide).reshape(tensor.size) for side in (old, new))
    change = (new - old).float()
    if tensor.role != "parameter":
        # A mask of infinities that stays as it is has not diverged.
        change.masked_fill_((new == old) | (new.isnan() & old.isnan()), 0)
    return change
