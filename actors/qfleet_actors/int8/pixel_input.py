"""The input layer's outputs for byte images, as bytes, with no detour through fp32."""

import functools

import numpy as np
import torch
from torch import Tensor

from qfleet_actors.int8.rounding import Levels
from qfleet_actors.int8.trace import span_of
from qfleet_core.agent.input_layer import InputLayer
from qfleet_core.kernels.compiling import Kernel, compiled_for


class PixelInput:
    """For the layer's present centre and scale. Its levels fit every possible image."""

    def __init__(self, layer: InputLayer) -> None:
        self._layer = layer
        extremes = torch.zeros(2, *layer.spec.shape, dtype=torch.uint8)
        extremes[1] = 255
        self.levels = Levels.covering(*span_of(layer(extremes)))
        self._unchanged = torch.equal(self._convert(extremes).flatten(), extremes.flatten())

    def __call__(self, observations: Tensor) -> np.ndarray:
        """In the order [batch, H, W, C]."""
        if not self._unchanged:
            return self._convert(observations).numpy()
        planes = observations.contiguous().flatten(1).numpy()
        return _interleave(*self._layer.shape)(planes)

    def _convert(self, observations: Tensor) -> Tensor:
        return self._layer.in_one_pass(observations, float(self.levels.step), int(self.levels.zero))


@functools.cache
def _interleave(channels: int, height: int, width: int) -> Kernel:
    """Compiled for one shape, because constant strides are what lets it vectorise."""
    pixels = height * width

    @compiled_for(channels, pixels)
    def kernel(images: np.ndarray) -> np.ndarray:
        out = np.empty_like(images)
        for i in range(len(images)):
            planes, image = images[i], out[i]
            for pixel in range(pixels):
                for channel in range(channels):
                    image[pixel * channels + channel] = planes[channel * pixels + pixel]
        return out

    return kernel
