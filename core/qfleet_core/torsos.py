"""Torsos turn an observation into features. The built-in ones fit themselves to any image."""

import copy
import inspect
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from qfleet_core.config import Code
from qfleet_core.errors import QfleetError


class ConvPlan(NamedTuple):
    side: int  # larger images are averaged down to about this
    layers: tuple[tuple[int, int, int], ...]  # channels, kernel, stride


CONV_PLANS = {
    "small": ConvPlan(42, ((16, 4, 2), (32, 4, 2))),
    "dqn2013": ConvPlan(84, ((16, 8, 4), (32, 4, 2))),
    "nature": ConvPlan(84, ((32, 8, 4), (64, 4, 2), (64, 3, 1))),
}
_SMALLEST_MAP = 7


class ConvTorso(nn.Module):
    def __init__(self, shape: tuple[int, ...], plan: ConvPlan) -> None:
        super().__init__()
        channels, height, width = shape
        self.pool = (max(1, round(height / plan.side)), max(1, round(width / plan.side)))
        sides = [height // self.pool[0], width // self.pool[1]]
        self.convs = nn.ModuleList()
        for outputs, kernel, stride in plan.layers:
            kernels, strides, pads, sides = zip(
                *(_fit(s, kernel, stride) for s in sides), strict=True
            )
            self.convs.append(nn.Conv2d(channels, outputs, kernels, strides, pads))
            channels = outputs
        self.to(memory_format=torch.channels_last)

    def forward(self, x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        if self.pool != (1, 1):
            x = functional.avg_pool2d(x, self.pool)
        for conv in self.convs:
            x = conv(x).relu_()
        return x.permute(0, 2, 3, 1)  # the order in memory, so flattening copies nothing


def _fit(side: int, kernel: int, stride: int) -> tuple[int, int, int, int]:
    """Kernel, stride, padding and output size along one axis. Small maps keep their size."""
    output = (side - kernel) // stride + 1
    return (kernel, stride, 0, output) if output >= _SMALLEST_MAP else (3, 1, 1, side)


def make_torso(network: Code, shape: tuple[int, ...]) -> nn.Module:
    if network == "mlp":
        return nn.Identity()
    if isinstance(network, str):
        return ConvTorso(shape, CONV_PLANS[network])
    if isinstance(network, nn.Module):
        return copy.deepcopy(network)
    parameters = inspect.signature(network).parameters.values()
    wants_shape = any(
        p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
        for p in parameters
    )
    torso = network(shape) if wants_shape else network()
    if not isinstance(torso, nn.Module):
        raise QfleetError(f"network must give a torch module, not {type(torso).__name__}.")
    return torso
