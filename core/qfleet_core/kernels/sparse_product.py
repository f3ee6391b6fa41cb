"""A matrix product on the CPU that skips the zeros of its left side."""

import functools
from typing import Any

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor
from torch.nn import functional

from qfleet_core.kernels.compiling import Kernel, compiled_for
from qfleet_core.kernels.simd import MASK_LANES, active_lanes, load, store, total

LANES = 64  # of the sums that stay in registers


def sparse_product(x: Tensor, weights: Tensor) -> Tensor:
    """x @ weights, whose columns are a multiple of LANES.

    Inputs that are 0 get no gradient, which is exact after a ReLU.
    """
    if x.shape[1:] != weights.shape[:1] or weights.shape[1] % LANES:  # the kernels check no bounds
        raise ValueError(f"an input of shape {tuple(x.shape)} does not fit the layer")
    out: Tensor = _SparseProduct.apply(x, weights.contiguous())
    return out


class _SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weights: Tensor) -> Tensor:
        context.save_for_backward(x, weights)
        return _product(x, weights)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor]:
        (x, weights), d_out, d_x = context.saved_tensors, gradients[0].contiguous(), None
        if context.needs_input_grad[0]:
            d_x = x.new_zeros(x.shape)
            _slopes(weights.shape[1])(
                _padded(x), weights.detach().numpy(), d_out.numpy(), d_x.numpy()
            )
        return d_x, _product(x.T, d_out)


def _product(x: Tensor, weights: Tensor) -> Tensor:
    out = x.new_zeros(len(x), weights.shape[1])
    _sums(weights.shape[1])(_padded(x), weights.detach().numpy(), out.numpy())
    return out


def _padded(x: Tensor) -> np.ndarray:
    """With rows of whole masks."""
    missing = -x.shape[1] % MASK_LANES
    return np.ascontiguousarray((functional.pad(x, (0, missing)) if missing else x).detach())


@functools.cache
def _sums(width: int) -> Kernel:
    @compiled_for(width)
    def kernel(x: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
        rows, inputs = x.shape
        values = x.reshape(-1)
        for first in range(0, inputs, MASK_LANES):  # these weights stay in the cache for all rows
            for row in range(rows):
                at = row * inputs + first
                active = active_lanes(load(x, at, MASK_LANES), False)
                for part in range(0, width if active else 0, LANES):
                    sums, rest = load(out, row * width + part, LANES), active
                    while rest:
                        i = trailing_zeros(rest)
                        rest &= rest - 1
                        value = values[np.uint64(at + i)]
                        sums = sums + load(weights, (first + i) * width + part, LANES) * value
                    store(out, row * width + part, sums)

    return kernel


@functools.cache
def _slopes(width: int) -> Kernel:
    @compiled_for(width)
    def kernel(x: np.ndarray, weights: np.ndarray, d_out: np.ndarray, d_x: np.ndarray) -> None:
        rows, inputs = x.shape
        for first in range(0, inputs, MASK_LANES):
            for row in range(rows):
                active = active_lanes(load(x, row * inputs + first, MASK_LANES), False)
                while active:
                    i = first + trailing_zeros(active)
                    active &= active - 1
                    terms = load(weights, i * width, width) * load(d_out, row * width, width)
                    d_x[np.uint64(row), np.uint64(i)] = total(terms)

    return kernel
