"""Vectors as values in Numba, which keeps short loops scalar. They stay in registers.

Arrays are contiguous, offsets count items from their start, and lanes are constants. Nothing is
checked.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

from qfleet_core.kernels.unaligned import address_in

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
        kind, address = context.get_value_type(vector), address_in(context, builder, array, *args[:2])
        return builder.load(builder.bitcast(address, kind.as_pointer()), align=4, typ=kind)

    return vector(array, types.int64, lanes), emit


@intrinsic
def store(_: Any, array: Any, at: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = address_in(context, builder, array, *args[:2])
        builder.store(args[2], builder.bitcast(address, args[2].type.as_pointer()), align=4)

    return types.void(array, types.int64, vector), emit


@intrinsic
def nonzero(_: Any, vector: Any) -> Any:
    """A bit for each lane that is not 0. A NaN counts, so it spreads as in a dense layer."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        flags = builder.fcmp_unordered("!=", args[0], args[0].type(None))
        return builder.zext(builder.bitcast(flags, ir.IntType(vector.lanes)), ir.IntType(64))

    return types.int64(vector), emit


@intrinsic
def total(_: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        real, name = ir.FloatType(), f"llvm.vector.reduce.fadd.v{vector.lanes}f32"
        kind = ir.FunctionType(real, [real, args[0].type])
        reduce = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(reduce, [real(0), args[0]], fastmath=_FAST)

    return types.float32(vector), emit


def _lane_by_lane(operation: Callable[..., Any], instruction: Callable[..., Any]) -> None:
    """Defines `operation` for a vector and a second one, or a number."""

    @intrinsic
    def apply(_: Any, left: Any, right: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            a, b = args
            if not isinstance(right, Vector):
                index = ir.IntType(32)
                first = builder.insert_element(a.type(None), b, index(0))
                b = builder.shuffle_vector(first, first, ir.VectorType(index, left.lanes)(None))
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
