"""How activations and weights become integers."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

_HEADROOM = 1.15  # beyond the largest activation seen
_FADE = 0.9  # of the last range, at each calibration
_MOST_INHERITED = 4  # times the range seen now, since new weights may have another scale
_TINY = 1e-20
# Without VNNI, x86 adds pairs of products in 16 bits, which full weights would overflow.
_WEIGHT_LIMIT = 127 if torch.cpu._is_vnni_supported() else 63


class Levels(NamedTuple):
    """The byte b stands for (b - zero) * step."""

    step: np.float32
    zero: np.uint8

    @staticmethod
    def covering(low: float, high: float) -> Levels:
        """0 is always a level, so padding and a subtracted background are exact."""
        low, high = min(low, 0), max(high, _TINY)
        step = (high - low) / (253 if low else 255)  # rounding the zero takes room
        return Levels(np.float32(step), np.uint8(np.ceil(-low / step)))


class IntegerWeights(NamedTuple):
    matrix: np.ndarray  # [outputs, inputs]
    scales: np.ndarray  # of each output
    bias: np.ndarray  # in fp32


class Calibration:
    """The range of each activation. One batch shows too little, so earlier ones still count."""

    def __init__(self) -> None:
        self._reach: dict[Hashable, np.ndarray] = {}

    def levels(self, key: Hashable, span: tuple[float, float]) -> Levels:
        reach = np.maximum([-span[0], span[1]], 0)
        inherited = _FADE * self._reach.get(key, reach)
        below, above = self._reach[key] = np.clip(inherited, reach, _MOST_INHERITED * reach)
        return Levels.covering(-_HEADROOM * below, _HEADROOM * above)


def round_weights(
    weight: Tensor, bias: Tensor, mean_input: Tensor, input_step: np.float32 | None = None
) -> IntegerWeights:
    """The bias undoes the rounding's mean error.

    With an `input_step`, it fits 32 bits in units of that step times the scale.
    """
    scales = (torch.maximum(-weight.amin(1), weight.amax(1)) / _WEIGHT_LIMIT).clamp(min=_TINY)
    if input_step:
        scales = torch.maximum(scales, bias.abs() / (float(input_step) * 2**30))
    rounded = (weight / scales[:, None]).round_()
    bias = bias + weight @ mean_input - scales * (rounded @ mean_input)
    return IntegerWeights(rounded.to(torch.int8).numpy(), scales.numpy(), bias.numpy())
