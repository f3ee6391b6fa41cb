"""Unaligned 64-bit access to byte arrays, which Numba lacks. Callers check the bounds.

Words are little-endian, as on every processor that torch and Ray support.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_WORD = ir.IntType(64)


def address_in(context: Any, builder: Any, kind: Any, array: Any, offset: Any) -> Any:
    return builder.gep(context.make_array(kind)(context, builder, array).data, [offset])


@intrinsic
def load_word(_: Any, array: Any, offset: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = address_in(context, builder, array, *args)
        return builder.load(builder.bitcast(address, _WORD.as_pointer()), align=1)

    return types.int64(array, types.intp), emit


@intrinsic
def store_word(_: Any, array: Any, offset: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = address_in(context, builder, array, *args[:2])
        builder.store(args[2], builder.bitcast(address, _WORD.as_pointer()), align=1)

    return types.void(array, types.intp, types.int64), emit


@intrinsic
def copy_bytes(_: Any, target: Any, to: Any, source: Any, start: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        destination = address_in(context, builder, target, *args[:2])
        origin = address_in(context, builder, source, *args[2:4])
        cgutils.raw_memcpy(builder, destination, origin, args[4], 1)

    return types.void(target, types.intp, source, types.intp, types.intp), emit
