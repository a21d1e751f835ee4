"""IEEE float32 arithmetic for whatever a verdict rests on, whichever shortcuts the task or the device has turned on.

TF32, bfloat16 and autocast keep 8 to 11 bits of each product. Two machines then differ by more than an audit allows.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

_NARROW = (torch.float16, torch.bfloat16)
_NARROWING = (Tensor.half, Tensor.bfloat16)
_DEVICES = ("cpu", "cuda", "mps")
_BACKENDS: Any = torch.backends
_KERNELS = (
    _BACKENDS.cuda.matmul,
    _BACKENDS.cudnn.conv,
    _BACKENDS.cudnn.rnn,
    _BACKENDS.mkldnn.matmul,
    _BACKENDS.mkldnn.conv,
    _BACKENDS.mkldnn.rnn,
)


@contextmanager
def ieee_float32() -> Iterator[None]:
    """Turns off TF32, reduced-precision kernels and autocast, and afterwards restores the caller's settings."""
    with ExitStack() as restore:
        if not _kernels_are_exact():
            for kernel in _KERNELS:
                restore.callback(setattr, kernel, "fp32_precision", kernel.fp32_precision)
            # torch refuses to read its older switches while they disagree with the newer, so both are set.
            with suppress(RuntimeError):
                restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            with suppress(RuntimeError):
                restore.callback(setattr, _BACKENDS.cudnn, "allow_tf32", _BACKENDS.cudnn.allow_tf32)
            torch.set_float32_matmul_precision("highest")
            _BACKENDS.cudnn.allow_tf32 = False
            for kernel in _KERNELS:
                kernel.fp32_precision = "ieee"
        for device in filter(torch.is_autocast_enabled, _DEVICES):
            restore.callback(torch.set_autocast_enabled, device, True)
            torch.set_autocast_enabled(device, False)
        yield


def widened(value: Any) -> Any:
    """A tensor, a type or a nest of them, with every 16-bit float as float32."""
    return tree_map(_widen, value)


def widen_model(model: nn.Module) -> nn.Module:
    """Makes a model's 16-bit parameters and buffers float32, in place."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype in _NARROW:
            tensor.data = tensor.data.float()
    return model


class PrecisionGuard(TorchFunctionMode):
    """Holds the task's own code to float32, even if it enters autocast or casts to 16 bits as it runs.

    Looking at every operation is slow, so the guard stays only if the code lowered its precision the first time.
    """

    _needed: bool | None = None
    _intervened = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """The context for one run of the code."""
        with ExitStack() as stack:
            stack.enter_context(ieee_float32())
            # Compiled kernels keep the precision that they were built with. The compiler takes seconds to import.
            if "torch._dynamo" in sys.modules:
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            if self._needed is not False:
                stack.enter_context(self)
            yield
        self._needed = self._intervened

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in _NARROWING:
            self._intervened = True
            func = Tensor.float
        wide_args, wide_kwargs = tree_map(self._widen_argument, (args, kwargs or {}))
        if _kernels_are_exact() and not any(map(torch.is_autocast_enabled, _DEVICES)):
            return func(*wide_args, **wide_kwargs)
        self._intervened = True
        with ieee_float32():
            return func(*wide_args, **wide_kwargs)

    def _widen_argument(self, value: Any) -> Any:
        wide = _widen(value)
        self._intervened |= wide is not value
        return wide


def _kernels_are_exact() -> bool:
    return all(kernel.fp32_precision == "ieee" for kernel in _KERNELS)


def _widen(value: Any) -> Any:
    if isinstance(value, Tensor) and value.dtype in _NARROW:
        return value.float()
    if isinstance(value, torch.dtype) and value in _NARROW:
        return torch.float32
    return value
