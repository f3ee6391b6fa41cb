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
from torch.nn import functional

from qfleet_core.kernels.compiling import Kernel, compiled_for, inlined
from qfleet_core.kernels.simd import above, active_lanes, load, maximum, store
from qfleet_core.kernels.unaligned import copy_bytes

_FEW_CHANNELS = 4  # these cost less to multiply than to tell apart
_LANES = 32  # three such sums fill AVX2's registers
_PIECE = 16


def pooled_convolution(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    """As `max_pool2d(conv2d(x, weight), 2).relu()`, for up to MASK_LANES channels."""
    if x.shape[1] != weight.shape[1]:  # the kernels check no bounds
        raise ValueError(f"an input of shape {tuple(x.shape)} does not fit the layer")
    out: Tensor = _PooledConvolution.apply(x.permute(0, 2, 3, 1).contiguous(), weight, padding)
    return out.permute(0, 3, 1, 2)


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
        width, channels = weight.shape[:2]
        rows = weight.permute(0, 2, 3, 1).flatten(2)
        rows = functional.pad(rows, (0, -3 * channels % _PIECE)).contiguous()
        d_rows = torch.zeros_like(rows)
        d_x = torch.empty_like(x) if context.needs_input_grad[0] else None
        tensors = (x, rows, out, gradients[0].contiguous(), d_rows, d_x)
        kernel = _backward(channels, width, context.padding)
        kernel(*(t.detach().numpy() for t in tensors if t is not None))
        d_weight = d_rows[..., : 3 * channels].unflatten(2, (3, channels)).contiguous()
        return d_x, d_weight.permute(0, 3, 1, 2), None


@functools.cache
def _forward(channels: int, width: int, padding: int) -> Kernel:
    lanes, few = math.gcd(width, _LANES), channels <= _FEW_CHANNELS

    @inlined
    def add_taps(
        x: np.ndarray, at: int, active: int, taps: np.ndarray, first: int, sums: np.ndarray, to: int
    ) -> None:
        """One pixel's share of three sums side by side, by one row of the kernel."""
        left, middle = load(sums, to, lanes), load(sums, to + width, lanes)
        right = load(sums, to + 2 * width, lanes)
        rest = (1 << channels) - 1 if few else active
        while rest:
            channel = trailing_zeros(rest)
            rest &= rest - 1
            value, tap = x[np.uint64(at + channel)], first + channel * 3 * width
            right = right + load(taps, tap, lanes) * value
            middle = middle + load(taps, tap + width, lanes) * value
            left = left + load(taps, tap + 2 * width, lanes) * value
        store(sums, to, left)
        store(sums, to + width, middle)
        store(sums, to + 2 * width, right)

    @inlined
    def pool(bits: np.ndarray, at: int, line: int) -> Any:
        """Floats above 0 are in the order of their bits, and the others' bits are below 0."""
        best = load(bits, at, lanes) & ~3
        for corner in range(1, 4):
            candidate = load(bits, at + (corner >> 1) * line + (corner & 1) * width, lanes)
            best = maximum(best, candidate & ~3 | corner)
        return above(best, 3)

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
                        active = active_lanes(load(x, at, channels), False)
                        for down in range(3 if active else 0):
                            reached = y + padding - down
                            ring = reached & 3 if 0 <= reached < 2 * rows else 4
                            first, to = down * channels * 3 * width, ring * line + column * width
                            for part in range(0, width, lanes):
                                add_taps(inputs, at, active, taps, first + part, sums, to + part)
                    y += 1
                top = (2 * row & 3) * line
                for column in range(columns):
                    at = top + (2 * column + 2 - padding) * width
                    to = ((image * rows + row) * columns + column) * width
                    for part in range(0, width, lanes):
                        store(out, to + part, pool(bits, at + part, line))
                sums[top : top + 2 * line] = 0

    return kernel


@functools.cache
def _backward(channels: int, width: int, padding: int) -> Kernel:
    """It takes one output channel at a time, so that the channel's weights stay in registers."""
    run = -(-3 * channels // _PIECE) * _PIECE

    @inlined
    def list_winners(
        out: np.ndarray, d_out: np.ndarray, line: int, lists: tuple[np.ndarray, ...]
    ) -> None:
        """For each channel of one image: where its winners' windows start, and their gradients."""
        counts, starts, slopes = lists
        counts[:] = 0
        bits = out.view(np.int32)
        for row in range(np.uint64(out.shape[0])):
            for column in range(np.uint64(out.shape[1])):
                pixel = np.int64(row) * out.shape[1] + np.int64(column)
                active = active_lanes(load(out, pixel * width, width), False)
                corner = 2 * (np.int64(row) * line + np.int64(column) * channels)
                while active:
                    channel = np.uint64(trailing_zeros(active))
                    active &= active - 1
                    winner, i = bits[row, column, channel], counts[channel]
                    starts[channel, i] = corner + (winner >> 1 & 1) * line + (winner & 1) * channels
                    slopes[channel, i] = d_out[row, column, channel]
                    counts[channel] += 1

    @inlined
    def gather(
        d_weight: np.ndarray, padded: np.ndarray, line: int, lists: tuple[np.ndarray, ...]
    ) -> None:
        counts, starts, slopes = lists
        for channel in range(np.uint64(width)):
            for part in range(0, run, _PIECE):
                tap = 3 * np.int64(channel) * run + part
                top, middle = load(d_weight, tap, _PIECE), load(d_weight, tap + run, _PIECE)
                bottom = load(d_weight, tap + 2 * run, _PIECE)
                for i in range(counts[channel]):
                    at, slope = starts[channel, i] + part, slopes[channel, i]
                    top = top + load(padded, at, _PIECE) * slope
                    middle = middle + load(padded, at + line, _PIECE) * slope
                    bottom = bottom + load(padded, at + 2 * line, _PIECE) * slope
                store(d_weight, tap, top)
                store(d_weight, tap + run, middle)
                store(d_weight, tap + 2 * run, bottom)

    @inlined
    def spread(
        weight: np.ndarray, d_padded: np.ndarray, line: int, lists: tuple[np.ndarray, ...]
    ) -> None:
        counts, starts, slopes = lists
        for channel in range(np.uint64(width)):
            for part in range(0, run, _PIECE):
                tap = 3 * np.int64(channel) * run + part
                top, middle = load(weight, tap, _PIECE), load(weight, tap + run, _PIECE)
                bottom = load(weight, tap + 2 * run, _PIECE)
                for i in range(counts[channel]):
                    at, slope = starts[channel, i] + part, slopes[channel, i]
                    for taps in (top, middle, bottom):
                        store(d_padded, at, load(d_padded, at, _PIECE) + taps * slope)
                        at += line

    @compiled_for(channels, width, padding)
    def kernel(
        x: np.ndarray,
        weight: np.ndarray,  # [width, kernel rows, run]: kernel columns x C, and then zeros
        out: np.ndarray,
        d_out: np.ndarray,
        d_weight: np.ndarray,
        d_x: Any = None,
    ) -> None:
        batch, height, across, _ = x.shape
        inner, line = across * channels, (across + 2 * padding) * channels
        size, margin = (height + 2 * padding) * line + _PIECE, padding * (line + channels)
        padded, d_padded = _zeros(size), _zeros(size)
        room = (width, out.shape[1] * out.shape[2])
        lists = np.empty(width, np.uint64), np.empty(room, np.int32), np.empty(room, np.float32)
        for image in range(batch):
            list_winners(out[image], d_out[image], line, lists)
            for y in range(height):
                copy_bytes(padded, margin + y * line, x, (image * height + y) * inner, 4 * inner)
            gather(d_weight, padded, line, lists)
            if d_x is not None:
                d_padded[:] = 0
                spread(weight, d_padded, line, lists)
                for y in range(height):
                    to = (image * height + y) * inner
                    copy_bytes(d_x, to, d_padded, margin + y * line, 4 * inner)

    return kernel


@inlined
def _zeros(size: int) -> np.ndarray:
    """They start at a cache line. Numba's own may start half-way."""
    floats = np.zeros(size + 16, np.float32)
    start = np.int64(floats.ctypes.data) // -4 % 16
    return floats[start : start + size]
