"""Convolutions on the CPU that visit only the inputs that are not 0."""

import functools
from typing import Any

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from qfleet_core.kernels.compiling import Kernel, compiled_for
from qfleet_core.kernels.simd import MASK_LANES, active_lanes, add_scaled, load, total
from qfleet_core.kernels.sparse_layout import SparseLayout


def can_scatter(x: Tensor) -> bool:
    return x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_exporting()


def scatter(x: Tensor, weights: Tensor, layout: SparseLayout) -> Tensor:
    """[batch, positions * channels] -> [batch, places * width].

    Inputs that it skips get no gradient, which is exact after a ReLU.
    """
    if x.shape[1:] != (len(layout.links) * layout.channels,):  # the kernel checks no bounds
        raise ValueError(f"an input of shape {tuple(x.shape)} does not fit the layer")
    out: Tensor = _Scatter.apply(x.contiguous(), weights.contiguous(), layout)
    return out


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weights: Tensor, layout: SparseLayout) -> Tensor:
        context.save_for_backward(x, weights)
        context.layout = layout
        out = x.new_zeros(len(x), layout.places * layout.width)
        _run(layout, x, weights, out)
        return out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor, None]:
        x, weights = context.saved_tensors
        d_weights = torch.zeros_like(weights)
        d_x = torch.zeros_like(x) if context.needs_input_grad[0] else None
        _run(context.layout, x, weights, gradients[0].contiguous(), d_weights, d_x)
        return d_x, d_weights, None


def _run(layout: SparseLayout, *tensors: Tensor | None) -> None:
    links, channels, width, _, rectify = layout
    kernel = _kernel(links.shape[1], channels, width, rectify)
    kernel(links, *(t.detach().numpy() for t in tensors if t is not None))


@functools.cache
def _kernel(count: int, channels: int, width: int, rectify: bool) -> Kernel:
    """Compiled for one layer, so that its loops unroll. With `d_weights` it runs backwards."""

    @compiled_for(count, channels, width, rectify)
    def kernel(
        links: np.ndarray,
        x: np.ndarray,
        weights: np.ndarray,
        out: np.ndarray,  # backwards, its gradient
        d_weights: Any = None,
        d_x: Any = None,
    ) -> None:
        batch, inputs = x.shape
        for row in range(np.uint64(batch)):
            for start in range(0, inputs, MASK_LANES):
                if start + MASK_LANES <= inputs:
                    values = load(x, np.int64(row) * inputs + start, MASK_LANES)
                    active = active_lanes(values, rectify)
                else:  # the row's tail, where each input is tested below
                    active = (1 << inputs - start) - 1
                while active:
                    i = np.uint64(start + trailing_zeros(active))
                    active &= active - 1
                    value, slope = x[row, i], np.float32(0)
                    if value == 0 or (rectify and value < 0):
                        continue
                    position, channel = i // np.uint64(channels), i % np.uint64(channels)
                    for link in range(count):
                        block, place = links[position, link, 0], links[position, link, 1]
                        if place < 0:
                            continue
                        at = np.int64(row) * out.shape[1] + place * width
                        weight = (block * channels + np.int64(channel)) * width
                        if d_weights is None:
                            add_scaled(out, at, weights, weight, value, width)
                        else:
                            add_scaled(d_weights, weight, out, at, value, width)
                        if d_x is not None:
                            slope += total(load(weights, weight, width) * load(out, at, width))
                    if d_x is not None:
                        d_x[row, i] = slope

    return kernel
