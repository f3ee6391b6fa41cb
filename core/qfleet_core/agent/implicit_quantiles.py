"""IQN's hidden layers (Dabney et al. 2018), which see a state at several quantile levels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qfleet_core.agent import td

_COSINES = 64
_FIXED_LEVELS = 32  # as many as the paper acts on


class AtLevels(NamedTuple):
    features: Tensor  # [batch, levels, features]
    levels: Tensor  # [batch or 1, levels], in fp32

    def float(self) -> AtLevels:
        return AtLevels(self.features.float(), self.levels)


class ImplicitQuantiles(nn.Module):
    """Multiplies the features by an embedding of each level (eq. 4), and runs `layers` on that."""

    frequencies: Tensor

    def __init__(self, features: int, samples: int, layers: nn.Module) -> None:
        super().__init__()
        self.embedding = nn.Linear(_COSINES, features)
        self.layers = layers
        self.register_buffer("frequencies", math.pi * torch.arange(_COSINES), persistent=False)
        self.samples = samples
        self.random = True  # or else the levels are evenly spaced

    def forward(self, features: Tensor) -> AtLevels:
        if self.random:
            levels = torch.rand(features.shape[0], self.samples, device=features.device)
        else:
            levels = td.even_levels(_FIXED_LEVELS, features.device)[None]
        embedded = self.embedding((levels[:, :, None] * self.frequencies).cos()).relu_()
        return AtLevels(self.layers(features[:, None] * embedded), levels)
