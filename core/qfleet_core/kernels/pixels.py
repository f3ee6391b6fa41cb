"""The input layer's work on byte images, in one pass on the CPU.

torch needs a pass each to convert, pool, centre, scale and reorder, and together those cost more
than the small network does.
"""

import functools

import numpy as np

from qfleet_core.kernels.compiling import Kernel, compiled_for


@functools.cache
def pixel_kernel(shape: tuple[int, ...], pool: tuple[int, int]) -> Kernel:
    """Compiled for one shape, because constant strides are what lets it vectorise."""
    channels, in_height, in_width = shape
    down, across = pool
    height, width = in_height // down, in_width // across

    @compiled_for(*shape, *pool, fastmath={"contract"})
    def kernel(
        images: np.ndarray, centre: np.ndarray, scale: float, offset: float, out: np.ndarray
    ) -> None:
        """[batch, C * H * W] bytes -> `out` [batch, h * w * C]. `centre` is [h * w * C] too."""
        gain, lift, share = np.float32(scale), np.float32(offset), np.float32(1 / (down * across))
        for i in range(len(images)):
            for y in range(height):
                row = images[i, y * down * in_width :]
                line, middle = out[i, y * width * channels :], centre[y * width * channels :]
                for x in range(width):
                    for c in range(channels):
                        total = np.int32(0)
                        for dy in range(down):
                            for dx in range(across):
                                pixel = row[(c * in_height + dy) * in_width + x * across + dx]
                                total = np.int32(total + pixel)
                        at = x * channels + c
                        line[at] = (np.float32(total) * share - middle[at]) * gain + lift

    return kernel
