"""A convolution of any kernel and stride as a table, which `scatter` runs.

An input is [positions, channels] and an output [places, width]. Each position has links. A link
adds the position's channels, times one [channels, width] block of the weights, to one place.
"""

from typing import Any, NamedTuple

import numpy as np


class SparseLayout(NamedTuple):
    links: np.ndarray  # [positions, links, 2]: a block and a place, or -1 for no link
    channels: int
    width: int
    places: int
    rectify: bool  # inputs below 0 count as 0, which spares the ReLU a pass of its own


def convolution_layout(shape: tuple[int, ...], conv: Any, rectify: bool) -> SparseLayout:
    """For inputs [H, W, C] and a Conv2d's weights as [kernel rows, kernel columns, C, width]."""
    kernel, width = conv.kernel_size, conv.out_channels
    axes = map(_axis_links, shape[:2], kernel, conv.stride, conv.padding, strict=True)
    (rows, height), (columns, across) = axes
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    links = rows * (kernel[1], across) + columns
    links = np.where((rows < 0) | (columns < 0), -1, links).reshape(shape[0] * shape[1], -1, 2)
    links = np.ascontiguousarray(links, np.int32)
    return SparseLayout(links, shape[2], width, height * across, rectify)


def _axis_links(side: int, kernel: int, stride: int, padding: int) -> tuple[np.ndarray, int]:
    """[side, links, 2] of the kernel's entry and the output that it reaches, and the outputs."""
    outputs = (side + 2 * padding - kernel) // stride + 1
    padded = np.arange(side)[:, None] + padding
    output = padded // stride - np.arange(-(-kernel // stride))
    entry = padded - stride * output
    real = (output >= 0) & (output < outputs) & (entry < kernel)
    return np.where(real[..., None], np.stack([entry, output], 2), -1), outputs
