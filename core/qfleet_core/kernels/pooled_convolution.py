"""A 3 x 3 convolution, a 2 x 2 max-pool and a ReLU on the CPU, skipping what is 0.

Forwards it visits the inputs that are not 0. Backwards it visits the outputs that are not, and of
their four candidates only the winner. An output's two lowest bits say which that was.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from numba.cpython.unsafe.numbers import trailing_zeros
from torch import Tensor

from qfleet_core.kernels.compiling import Kernel, compiled_for, inlined
from qfleet_core.kernels.unaligned import copy_bytes
from qfleet_core.kernels.vectors import above, load, maximum, nonzero, store

MAX_CHANNELS = 64  # a bit each
_FEW_CHANNELS = 4  # these cost less to multiply than to tell apart
_LANES = 32  # three such sums fill AVX2's registers


def pooled_convolution(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    """[batch, H, W, C] -> [batch, h, w, width], for a Conv2d's weight."""
    out: Tensor = _PooledConvolution.apply(x.contiguous(), weight, padding)
    return out


class _PooledConvolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, padding: int) -> Tensor:
        sides = [(side + 2 * padding - 2) // 2 for side in x.shape[1:3]]
        out = x.new_empty(len(x), *sides, len(weight))
        taps = weight.detach().permute(2, 1, 3, 0).contiguous()
        _forward(x.shape[3], len(weight), padding)(x.detach().numpy(), taps.numpy(), out.numpy())
        context.save_for_backward(x, weight, out)
        context.padding = padding
        return out

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor, None]:
        x, weight, out = context.saved_tensors
        weight = weight.permute(0, 2, 3, 1).contiguous()
        d_weight = torch.zeros_like(weight)
        d_x = torch.empty_like(x) if context.needs_input_grad[0] else None
        tensors = (x, weight, out, gradients[0].contiguous(), d_weight, d_x)
        kernel = _backward(x.shape[3], len(weight), context.padding)
        kernel(*(t.detach().numpy() for t in tensors if t is not None))
        return d_x, d_weight.permute(0, 3, 1, 2), None


@functools.cache
def _forward(channels: int, width: int, padding: int) -> Kernel:
    lanes, few = math.gcd(width, _LANES), channels <= _FEW_CHANNELS

    @compiled_for(channels, width, padding)
    def kernel(x: np.ndarray, taps: np.ndarray, out: np.ndarray) -> None:
        """`taps` is [kernel rows, C, kernel columns, width]."""
        batch, height, across, _ = x.shape
        _, rows, columns, _ = out.shape
        line = (across + 2) * width
        sums = _zeros(5 * line)  # a ring of four rows of the convolution, and one to throw away
        inputs, bits = x.reshape(-1), sums.view(np.int32)
        for image in range(batch):
            y = 0
            for row in range(rows):
                while y < min(height, 2 * row + 4 - padding):
                    for column in range(across):
                        at = ((image * height + y) * across + column) * channels
                        active = nonzero(load(x, at, channels))
                        for tap in range(3 if active else 0):
                            reached = y + padding - tap
                            ring = reached & 3 if 0 <= reached < 2 * rows else 4
                            for part in range(0, width, lanes):
                                to = ring * line + column * width + part
                                left = load(sums, to, lanes)
                                middle = load(sums, to + width, lanes)
                                right = load(sums, to + 2 * width, lanes)
                                rest = (1 << channels) - 1 if few else active
                                while rest:
                                    c = trailing_zeros(rest)
                                    rest &= rest - 1
                                    value = inputs[np.uint64(at + c)]
                                    w = (tap * channels + c) * 3 * width + part
                                    right = right + load(taps, w, lanes) * value
                                    middle = middle + load(taps, w + width, lanes) * value
                                    left = left + load(taps, w + 2 * width, lanes) * value
                                store(sums, to, left)
                                store(sums, to + width, middle)
                                store(sums, to + 2 * width, right)
                    y += 1
                top = (2 * row & 3) * line
                for column in range(columns):
                    for part in range(0, width, lanes):
                        at = top + (2 * column + 2 - padding) * width + part
                        # Floats above 0 are in the order of their bits.
                        best = load(bits, at, lanes) & ~3
                        for corner in range(1, 4):
                            sum_ = load(bits, at + (corner >> 1) * line + (corner & 1) * width, lanes)
                            best = maximum(best, sum_ & ~3 | corner)
                        store(out, ((image * rows + row) * columns + column) * width + part, above(best, 3))
                sums[top : top + 2 * line] = 0

    return kernel


@functools.cache
def _backward(channels: int, width: int, padding: int) -> Kernel:
    run = 3 * channels  # a row of the kernel
    lanes = math.gcd(run, 16) if run > 16 else run

    @compiled_for(channels, width, padding)
    def kernel(
        x: np.ndarray,
        weight: np.ndarray,  # [width, kernel rows, kernel columns, C]
        out: np.ndarray,
        d_out: np.ndarray,
        d_weight: np.ndarray,
        d_x: Any = None,
    ) -> None:
        batch, height, across, _ = x.shape
        _, rows, columns, _ = out.shape
        line = (across + 2 * padding) * channels
        padded = _zeros((height + 2 * padding) * line)
        d_padded = _zeros(len(padded))
        slopes, bits = d_out.reshape(-1), out.reshape(-1).view(np.int32)
        for image in range(batch):
            for y in range(height):
                at, to = (image * height + y) * across * channels, (y + padding) * line + padding * channels
                copy_bytes(padded, to, x, at, 4 * across * channels)
            for row in range(rows):
                for column in range(columns):
                    first = ((image * rows + row) * columns + column) * width
                    active = nonzero(load(out, first, width))
                    while active:
                        c = trailing_zeros(active)
                        active &= active - 1
                        slope, winner = slopes[np.uint64(first + c)], bits[np.uint64(first + c)]
                        corner = (2 * row + (winner >> 1 & 1)) * line + (2 * column + (winner & 1)) * channels
                        for tap in range(3):
                            for part in range(0, run, lanes):
                                w, at = (3 * c + tap) * run + part, corner + tap * line + part
                                store(d_weight, w, load(d_weight, w, lanes) + load(padded, at, lanes) * slope)
                                if d_x is not None:
                                    store(d_padded, at, load(d_padded, at, lanes) + load(weight, w, lanes) * slope)
            if d_x is not None:
                for y in range(height):
                    at, to = (image * height + y) * across * channels, (y + padding) * line + padding * channels
                    copy_bytes(d_x, at, d_padded, to, 4 * across * channels)
                d_padded[:] = 0

    return kernel


@inlined
def _zeros(size: int) -> np.ndarray:
    """They start at a cache line. Numba's own may start half-way."""
    floats = np.zeros(size + 16, np.float32)
    start = np.int64(floats.ctypes.data) // -4 % 16
    return floats[start : start + size]
