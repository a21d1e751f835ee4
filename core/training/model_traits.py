"""Describes all that a model holds beside its state dict's values, so that a job's side effects on it show."""

import enum
import re
from collections import OrderedDict, defaultdict
from functools import partial
from pathlib import PurePath
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any
from weakref import ReferenceType

import numpy as np
import torch
from torch import Tensor, nn

from fedledger.training.state_dict import master

_SCALARS = {bool, int, float, str, bytes, type(None)}
_CONSTANTS = (type, enum.Enum, PurePath, re.Pattern, range, slice, ModuleType, torch.dtype, torch.device)
_SEQUENCES = {list, tuple, set, frozenset, torch.Size}
_MAPPINGS = {dict, OrderedDict, defaultdict}
# Describing a model must cost far less than building it.
_MAX_OBJECTS = 20_000
_MAX_VALUES = 2**24


class _Opaque(Exception):
    """A value may hold state that cannot be read, or is too large to describe."""


def traits_of(model: nn.Module) -> list[object] | None:
    """A description that is equal for two states of a model only if they behave alike on the same weights.

    There is none if the model holds something that could change unseen, such as a generator or an open file.
    """
    try:
        describer = _Describer(model)
        describer.describe(model)
    except (_Opaque, RecursionError):
        return None
    return describer.traits


class _Describer:
    def __init__(self, model: nn.Module) -> None:
        self.traits: list[object] = []
        self._places: dict[int, int] = {}
        self._values = 0
        self._modules: set[int] = set()
        # Their values are loaded before each job.
        self._loaded: set[int] = set()
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):
                raise _Opaque
            self._modules.add(id(module))
            self._loaded.update(map(id, module._parameters.values()))
            saved = module._buffers.keys() - module._non_persistent_buffers_set
            self._loaded.update(id(module._buffers[name]) for name in saved)

    def describe(self, value: Any) -> None:
        """Appends a value's description to `traits`."""
        kind = type(value)
        if kind in _SCALARS:
            self.traits.append(value)
        elif kind in _MAPPINGS:
            self.traits.append((kind, *[key if type(key) in _SCALARS else id(key) for key in value]))
            self._describe_all(value.values())
        elif kind in _SEQUENCES:
            self.traits.append((kind, len(value)))
            self._describe_all(value)
        elif id(value) in self._places:
            self.traits.append((id, self._places[id(value)]))
        elif isinstance(value, _CONSTANTS):
            self.traits.append(value)
        elif len(self._places) < _MAX_OBJECTS:
            self._places[id(value)] = len(self._places)
            self.traits.append(kind)
            self._describe_object(value)
        else:
            raise _Opaque

    def _describe_all(self, values: Any) -> None:
        for value in values:
            # Most of a module's attributes are empty tables of hooks.
            if type(value) in _MAPPINGS and not value:
                self.traits.append(dict)
            else:
                self.describe(value)

    def _describe_object(self, value: Any) -> None:
        if isinstance(value, Tensor):
            self._describe_tensor(value)
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            self._count(value.size)
            self.traits.append((value.dtype.str, value.shape, value.tobytes()))
        elif isinstance(value, FunctionType):
            self.traits.append(value.__code__)
            self._describe_all([*_closed_over(value), value.__defaults__, value.__kwdefaults__, vars(value)])
        elif isinstance(value, BuiltinFunctionType):
            self._describe_all([value.__qualname__, value.__self__])
        elif isinstance(value, MethodType):
            self._describe_all([value.__func__, value.__self__])
        elif isinstance(value, partial):
            self._describe_all([value.func, value.args, value.keywords, vars(value)])
        elif isinstance(value, ReferenceType):
            self.describe(value())
        elif _is_plain(type(value)):
            attributes = vars(value)
            if id(value) in self._modules:
                # The cache puts each module back into its first mode.
                attributes = attributes | {"training": None}
            self.describe(attributes)
        else:
            raise _Opaque

    def _describe_tensor(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or tensor._backward_hooks or tensor._post_accumulate_grad_hooks:
            raise _Opaque
        self.traits.append(
            (id(tensor), tensor.requires_grad, tensor.dtype, tensor.device, tensor.shape, tensor.stride())
        )
        self.describe(vars(tensor))
        if id(tensor) not in self._loaded:
            if tensor.requires_grad or tensor.is_quantized or tensor.is_meta:
                raise _Opaque
            self._count(tensor.numel())
            self.traits.append(master(tensor, copy=False).tobytes())

    def _count(self, values: int) -> None:
        self._values += values
        if self._values > _MAX_VALUES:
            raise _Opaque


def _is_plain(kind: Any) -> bool:
    """Whether an instance keeps all its state in `vars`. A class made inside a call may use that call's variables."""
    slotted = any(vars(parent).get("__slots__") for parent in kind.__mro__)
    written_in_python = kind.__new__ is object.__new__ and kind.__dictoffset__ != 0
    return written_in_python and not slotted and "<locals>" not in kind.__qualname__


def _closed_over(function: FunctionType) -> list[object]:
    try:
        return [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:
        # A variable that is not assigned yet.
        raise _Opaque from None
