"""Vectors as values in Numba, which keeps short loops scalar. They stay in registers.

Arrays are contiguous, offsets count items from their start, and lanes are constants. Nothing is
checked. A vector that outlives a branch needs a power of two of lanes, or LLVM takes it apart.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from qfleet_core.kernels.unaligned import address_in

MASK_LANES = 64
_PIECE = 16  # floats between a load and its store, so that registers do not spill
_FAST = ("fast",)


class Vector(types.Type):
    def __init__(self, dtype: Any, lanes: int) -> None:
        self.dtype, self.lanes = dtype, lanes
        super().__init__(f"Vector({dtype}, {lanes})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        item = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(item, vector.lanes))


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, at: Any, lanes: Any) -> Any:
    """array.flat[at : at + lanes]."""
    vector = Vector(array.dtype, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = address_in(context, builder, array, *args[:2])
        return _load(builder, address, context.get_value_type(vector))

    return vector(array, types.int64, lanes), emit


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _store(builder, address_in(context, builder, array, *args[:2]), args[2])

    return types.void(array, types.int64, vector), emit


@intrinsic(prefer_literal=True)
def add_scaled(
    _: Any, out: Any, at: Any, source: Any, source_at: Any, scale: Any, width: Any
) -> Any:
    """out[at : at + width] += scale * source[source_at : source_at + width]."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to = address_in(context, builder, out, *args[:2])
        of = address_in(context, builder, source, *args[2:4])
        for start in range(0, width.literal_value, _PIECE):
            kind = ir.VectorType(ir.FloatType(), min(_PIECE, width.literal_value - start))
            piece_to, piece_of = (builder.gep(p, [ir.IntType(64)(start)]) for p in (to, of))
            factor = _spread(builder, args[4], kind)
            product = builder.fmul(_load(builder, piece_of, kind), factor, flags=_FAST)
            summed = builder.fadd(_load(builder, piece_to, kind), product, flags=_FAST)
            _store(builder, piece_to, summed)

    return types.void(out, types.int64, source, types.int64, types.float32, width), emit


@intrinsic(prefer_literal=True)
def active_lanes(_: Any, vector: Any, rectify: Any) -> Any:
    """A bit for each of up to MASK_LANES floats that is not 0, or with `rectify` above 0."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Unordered, so that a NaN counts and spreads as it would in a dense layer.
        test = ">" if rectify.literal_value else "!="
        active = builder.fcmp_unordered(test, args[0], args[0].type(None))
        return builder.zext(builder.bitcast(active, ir.IntType(vector.lanes)), ir.IntType(64))

    return types.int64(vector, rectify), emit


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        real, name = ir.FloatType(), f"llvm.vector.reduce.fadd.v{vector.lanes}f32"
        kind = ir.FunctionType(real, [real, args[0].type])
        reduce = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(reduce, [real(0), args[0]], fastmath=_FAST)

    return types.float32(vector), emit


def _load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=4, typ=kind)


def _store(builder: Any, address: Any, vector: Any) -> None:
    builder.store(vector, builder.bitcast(address, vector.type.as_pointer()), align=4)


def _spread(builder: Any, value: Any, kind: Any) -> Any:
    index = ir.IntType(32)
    first = builder.insert_element(kind(None), value, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, kind.count)(None))


def _lane_by_lane(operation: Callable[..., Any], instruction: Callable[..., Any]) -> None:
    """Defines `operation` for a vector and a second one, or a number."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a, b = args
            b = b if isinstance(right, Vector) else _spread(builder, b, a.type)
            return instruction(builder, a, b)

        return left(left, right if isinstance(right, Vector) else left.dtype), emit

    @overload(operation, strict=False)
    def _(left: Any, right: Any) -> Any:
        return (lambda left, right: apply(left, right)) if isinstance(left, Vector) else None


def maximum(left: Any, right: Any) -> Any:
    """Of integers."""
    raise NotImplementedError("only kernels can call this")


def above(left: Any, right: Any) -> Any:
    """The integers of `left` that are above `right`, and 0 for the others."""
    raise NotImplementedError("only kernels can call this")


_lane_by_lane(operator.add, lambda ir_, a, b: ir_.fadd(a, b, flags=_FAST))
_lane_by_lane(operator.mul, lambda ir_, a, b: ir_.fmul(a, b, flags=_FAST))
_lane_by_lane(operator.and_, lambda ir_, a, b: ir_.and_(a, b))
_lane_by_lane(operator.or_, lambda ir_, a, b: ir_.or_(a, b))
_lane_by_lane(maximum, lambda ir_, a, b: ir_.select(ir_.icmp_signed(">", a, b), a, b))
_lane_by_lane(above, lambda ir_, a, b: ir_.select(ir_.icmp_signed(">", a, b), a, a.type(None)))
