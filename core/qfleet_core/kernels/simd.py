"""Vector instructions on runs of float32 for Numba, which keeps short loops scalar.

Arrays are contiguous, places count floats from their start, and widths are constants. Nothing is
checked.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from qfleet_core.kernels.unaligned import address_in

MASK_LANES = 64
_PIECE = 16  # floats between a load and its store, so that registers do not spill
_FAST = ("fast",)


@intrinsic(prefer_literal=True)
def active_lanes(_: Any, array: Any, at: Any, rectify: Any) -> Any:
    """A bit for each of MASK_LANES floats that is not 0, or with `rectify` not 0 or below."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = _load(builder, address_in(context, builder, array, *args[:2]), MASK_LANES)
        # Unordered, so that a NaN counts and spreads as it would in a dense layer.
        test = ">" if rectify.literal_value else "!="
        active = builder.fcmp_unordered(test, values, values.type(None))
        return builder.bitcast(active, ir.IntType(MASK_LANES))

    return types.int64(array, types.int64, rectify), emit


@intrinsic(prefer_literal=True)
def add_scaled(
    _: Any, out: Any, at: Any, source: Any, source_at: Any, scale: Any, width: Any
) -> Any:
    """out[at : at + width] += scale * source[source_at : source_at + width]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to = address_in(context, builder, out, *args[:2])
        of = address_in(context, builder, source, *args[2:4])
        for start in range(0, width.literal_value, _PIECE):
            lanes = min(_PIECE, width.literal_value - start)
            piece_to, piece_of = (builder.gep(p, [ir.IntType(64)(start)]) for p in (to, of))
            factor = _spread(builder, args[4], lanes)
            product = builder.fmul(_load(builder, piece_of, lanes), factor, flags=_FAST)
            total = builder.fadd(_load(builder, piece_to, lanes), product, flags=_FAST)
            builder.store(total, builder.bitcast(piece_to, total.type.as_pointer()), align=4)

    return types.void(out, types.int64, source, types.int64, types.float32, width), emit


@intrinsic(prefer_literal=True)
def dot(_: Any, a: Any, a_at: Any, b: Any, b_at: Any, width: Any) -> Any:
    """a[a_at : a_at + width] @ b[b_at : b_at + width]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes, real = width.literal_value, ir.FloatType()
        left = _load(builder, address_in(context, builder, a, *args[:2]), lanes)
        right = _load(builder, address_in(context, builder, b, *args[2:4]), lanes)
        total = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(real, [real, left.type]),
            f"llvm.vector.reduce.fadd.v{lanes}f32",
        )
        products = builder.fmul(left, right, flags=_FAST)
        return builder.call(total, [real(0), products], fastmath=_FAST)

    return types.float32(a, types.int64, b, types.int64, width), emit


def _load(builder: Any, address: Any, lanes: int) -> Any:
    vector = ir.VectorType(ir.FloatType(), lanes)
    return builder.load(builder.bitcast(address, vector.as_pointer()), align=4, typ=vector)


def _spread(builder: Any, value: Any, lanes: int) -> Any:
    empty, index = ir.VectorType(value.type, lanes)(None), ir.IntType(32)
    first = builder.insert_element(empty, value, index(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(index, lanes)(None))
