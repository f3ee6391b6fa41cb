"""The modules of the convolutional torsos."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from qfleet_core.kernels.pooled_convolution import pooled_convolution
from qfleet_core.kernels.scatter import can_scatter, scatter
from qfleet_core.kernels.simd import MASK_LANES
from qfleet_core.kernels.sparse_layout import SparseLayout, convolution_layout

Layers = Sequence[tuple[int, int, int]]  # channels, kernel, stride

_SMALLEST_POOLED = 10  # smaller maps keep their size
_SPARSE_INIT = 0.4  # of torch's spread: what stays of the random weights is noise on new states


class Convolutions(nn.Module):
    def __init__(
        self, shape: tuple[int, ...], layers: Layers, smallest_map: int, bias: bool = True
    ) -> None:
        super().__init__()
        channels, sides = shape[0], shape[1:]
        self.convs = nn.ModuleList()
        self._maps = []  # each convolution's input: [H, W, C]
        for outputs, kernel, stride in layers:
            self._maps.append((*sides, channels))
            fitted = [_fit(side, kernel, stride, smallest_map) for side in sides]
            kernels, strides, pads, sides = zip(*fitted, strict=True)
            self.convs.append(nn.Conv2d(channels, outputs, kernels, strides, pads, bias=bias))
            channels = outputs
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        for conv in self.convs:
            x = functional.conv2d(*regroup(x, conv)) if x.is_cuda else conv(x)
            x = x.relu_()
        return x.permute(0, 2, 3, 1)  # the order in memory, so flattening copies nothing


class SparseConvolutions(Convolutions):
    """Its cost on a CPU follows how much of the screen differs from the background.

    The background is 0 after the input layer. With no biases it stays 0, and can be skipped.
    """

    def __init__(self, shape: tuple[int, ...], layers: Layers, smallest_map: int) -> None:
        super().__init__(shape, layers, smallest_map, bias=False)
        self._layouts: list[SparseLayout] = []
        for i, (conv, inputs) in enumerate(zip(self.convs, self._maps, strict=True)):
            assert isinstance(conv, nn.Conv2d)
            weight = _SPARSE_INIT * conv.weight.detach().permute(2, 3, 1, 0).contiguous()
            conv.weight = nn.Parameter(weight.permute(3, 2, 0, 1))  # in memory as `scatter` reads
            self._layouts.append(convolution_layout(inputs, conv, rectify=i > 0))

    def forward(self, x: Tensor) -> Tensor:
        if not can_scatter(x):
            return super().forward(x).flatten(1)
        x = x.permute(0, 2, 3, 1).flatten(1)
        conv: Any
        for conv, layout in zip(self.convs, self._layouts, strict=True):
            x = scatter(x, conv.weight.permute(2, 3, 1, 0), layout)
        return x.relu_()


class PooledConvolutions(nn.Module):
    """Each is 3 x 3 and followed by a max-pool, which forgives an object's exact place.

    Like `SparseConvolutions`, it has no biases, and on a CPU it skips the background.
    """

    def __init__(self, shape: tuple[int, ...], widths: Sequence[int]) -> None:
        super().__init__()
        self.convs = nn.ModuleList()
        self._pools = []
        side = min(shape[1:])
        for i, (inputs, outputs) in enumerate(itertools.pairwise((shape[0], *widths))):
            pools = side >= _SMALLEST_POOLED
            padding = int(i > 0 or not pools)  # 42 pixels become 40, which halve three times
            conv = nn.Conv2d(inputs, outputs, 3, padding=padding, bias=False)
            conv.weight.detach().mul_(_SPARSE_INIT)
            self.convs.append(conv)
            self._pools.append(pools)
            side = (side + 2 * padding - 2) // (2 if pools else 1)
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        conv: Any
        for conv, pools in zip(self.convs, self._pools, strict=True):
            if pools and can_scatter(x) and conv.in_channels <= MASK_LANES:
                x = pooled_convolution(x, conv.weight, conv.padding[0])
            else:
                x = functional.max_pool2d(conv(x), 2 if pools else 1).relu()
        return x.permute(0, 2, 3, 1)


def regroup(x: Tensor, conv: Any) -> tuple[Tensor, Tensor, Tensor, tuple, tuple]:
    """Arguments for `conv2d` that equal `conv(x)`, with a stride's pixels as one pixel's channels.

    Tensor cores are slow on few channels. In channels-last memory it is free.
    """
    (down, across), weight = conv.stride, conv.weight
    if conv.in_channels < 8 and x.shape[3] % across == 0:
        x, weight = (
            t.permute(0, 2, 3, 1).unflatten(2, (-1, across)).flatten(3).permute(0, 3, 1, 2)
            for t in (x, weight)
        )
        across = 1
    return x, weight, conv.bias, (down, across), conv.padding


def _fit(side: int, kernel: int, stride: int, smallest: int) -> tuple[int, int, int, int]:
    """Kernel, stride, padding and output size along one axis. Small maps keep their size."""
    output = (side - kernel) // stride + 1
    return (kernel, stride, 0, output) if output >= smallest else (3, 1, 1, side)
