"""Asks for memory before a kernel needs it.

Kernels read a chunk of each update in turn, which is more streams than a processor follows by itself. Without this
hint the median of 50 updates takes 1.6 times as long, and their mean 2.7 times.
"""

from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from fedledger.protocol.layout import CHUNK, Array

_LINE_BYTES = 64


def _instruction(_: Any, address: Any) -> Any:
    def code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        declared = builder.module.declare_intrinsic(
            "llvm.prefetch.p0", fnty=ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        )
        # To read, into the second-level cache, as data.
        builder.call(declared, [builder.inttoptr(arguments[0], pointer), number(0), number(2), number(1)])

    return types.void(types.int64), code


_ask_for: Any = intrinsic(_instruction)


@njit(cache=True, nogil=True, inline="always")
def prefetch(values: Array, row: int, start: int) -> None:
    """Prefetches a chunk's worth of one row. It is only a hint, and so is harmless past the end."""
    address = values.ctypes.data + (row * values.shape[1] + start) * values.itemsize
    for offset in range(0, CHUNK * values.itemsize, _LINE_BYTES):
        _ask_for(address + offset)
