"""How a kernel reads a round's updates: each where it lies in memory, by its address in `Updates.addresses`.

Copying them into one matrix would take longer than most kernels do, and numba's lists count references at every read.

Kernels read a chunk of each update in turn, which is more streams than a processor follows by itself, so they prefetch.
Without that the median of 50 updates takes 1.6 times as long, and their mean 2.7 times.
"""

from typing import Any

from llvmlite import ir
from numba import carray, njit, types
from numba.extending import intrinsic

from fedledger.protocol.layout import CHUNK, Array

_LINE_BYTES = 64
_VALUE_BYTES = 2


def _as_pointer(_: Any, address: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.int16)(types.int64), code


def _prefetch_instruction(_: Any, address: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        declared = builder.module.declare_intrinsic(
            "llvm.prefetch.p0", fnty=ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        )
        # To read, into the second-level cache, as data.
        builder.call(declared, [builder.inttoptr(arguments[0], pointer), number(0), number(2), number(1)])

    return types.void(types.int64), code


_pointer_to: Any = intrinsic(_as_pointer)
_prefetch_line: Any = intrinsic(_prefetch_instruction)


@njit(cache=True, nogil=True, inline="always")
def values_at(address: int, start: int, stop: int) -> Array:
    """The 16-bit values of one update from `start` to `stop`, which must lie within its layout."""
    values: Array = carray(_pointer_to(address + start * _VALUE_BYTES), stop - start)
    return values


@njit(cache=True, nogil=True, inline="always")
def prefetch(address: int, start: int) -> None:
    """Prefetches a chunk's worth of one update. It is only a hint, and so is harmless past the end."""
    for offset in range(0, CHUNK * _VALUE_BYTES, _LINE_BYTES):
        _prefetch_line(address + start * _VALUE_BYTES + offset)
