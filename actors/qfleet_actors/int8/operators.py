"""What ONNX Runtime computes in 8 bits. Images are [batch, H, W, C]."""

from typing import Any

import numpy as np
import torch

from qfleet_actors.int8.feature_maps import Window, Work
from qfleet_actors.int8.rounding import IntegerWeights, Levels
from qfleet_actors.int8.runtime import BYTES, CONTRIB, FLOATS, Operator, operator

# Gathering a window costs little beside a convolution, and more than any other operator.
_CONVOLUTION_BREAK_EVEN, _CHEAP_BREAK_EVEN = 0.75, 0.3
_FEW_CHANNELS = 16  # below that, a convolution is slow on whole maps however much has changed
_SYMMETRIC = np.int8(0)


def convolution(window: Window, weights: IntegerWeights, x: Levels, y: Levels) -> Work:
    """The weights are [outputs, H * W * C]."""
    matrix, scales, bias = weights
    bias = np.rint(bias / scales / x.step).astype(np.int32)

    def convolve(kernel: np.ndarray, **geometry: Any) -> Operator:
        operands = (BYTES, *x, kernel, scales, _SYMMETRIC, *y, bias)
        return operator("QLinearConv", *operands, channels_last=1, domain=CONTRIB, **geometry)

    kernel = matrix.reshape(len(matrix), window.height, window.width, -1).transpose(0, 3, 1, 2)
    on_maps = convolve(kernel, **_geometry(window)) if kernel.shape[1] >= _FEW_CHANNELS else None
    return Work(convolve(matrix[:, :, None, None]), on_maps, _CONVOLUTION_BREAK_EVEN)


def max_pool(window: Window, channels: int) -> Work:
    pixels = window.height * window.width
    reduce = operator("NhwcMaxPool", BYTES, kernel_shape=[1, pixels], domain=CONTRIB)
    return Work(
        lambda windows: reduce(windows.reshape(1, -1, pixels, channels)),
        operator("NhwcMaxPool", BYTES, domain=CONTRIB, **_geometry(window)),
        _CHEAP_BREAK_EVEN,
    )


def relu(levels: Levels) -> Work:
    clip = operator("Clip", BYTES, levels.zero)
    return Work(clip, clip, _CHEAP_BREAK_EVEN)


def add(a: Levels, b: Levels, y: Levels) -> Work:
    total = operator("QLinearAdd", BYTES, *a, BYTES, *b, *y, domain=CONTRIB)
    return Work(total, total, _CHEAP_BREAK_EVEN)


def dense(weights: IntegerWeights, x: Levels | None) -> Operator:
    """Gives fp32. With no levels it takes fp32 too, and finds the range of each batch itself."""
    matrix, scales, bias = weights
    matrix = torch.from_numpy(matrix).T.contiguous().numpy()  # NumPy's own is slower
    if x is None:
        operands: tuple = ("DynamicQuantizeMatMul", FLOATS, matrix, scales)
    else:
        operands = ("MatMulIntegerToFloat", BYTES, matrix, x.step, scales, x.zero)
    return operator(*operands, _SYMMETRIC, bias, gives=FLOATS, domain=CONTRIB)


def quantize(levels: Levels, order: list[int], wanted_order: list[int]) -> Operator:
    """The orders are those of the axes, before and after."""
    convert = operator("QuantizeLinear", FLOATS, *levels)
    arrange = _transpose(order, wanted_order)
    return lambda floats: arrange(convert(floats))


def dequantize(levels: Levels, order: list[int], wanted_order: list[int]) -> Operator:
    arrange = _transpose(order, wanted_order)
    convert = operator("DequantizeLinear", BYTES, *levels, gives=FLOATS)
    return lambda values: convert(arrange(values))


def _transpose(order: list[int], wanted: list[int]) -> Operator:
    if order == wanted:
        return lambda values: values
    return operator("Transpose", BYTES, perm=[order.index(axis) for axis in wanted])


def _geometry(window: Window) -> dict[str, Any]:
    return {"kernel_shape": window[:2], "strides": window[2:4], "pads": window[4:6] * 2}
