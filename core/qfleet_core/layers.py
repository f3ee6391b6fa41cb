"""The layers that torch does not have."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from qfleet_core.spec import Spec


class Input(nn.Module):
    """Observations as the environment gives them -> floats of shape [batch, *spec.input_shape].

    The centre and the scale are buffers, so they are saved and exported with the weights.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        per_feature = spec.input_shape if spec.kind == "vector" else ()
        self.register_buffer("centre", torch.zeros(spec.input_shape))
        self.register_buffer("scale", torch.full(per_feature, 1 / spec.pixel_range))

    def forward(self, observations: Tensor) -> Tensor:
        return (self.arrange(observations) - self.centre) * self.scale

    def arrange(self, observations: Tensor) -> Tensor:
        if self.spec.channels_last:
            observations = observations.movedim(-1, -3)
        return observations.reshape(-1, *self.spec.input_shape)

    def fit(self, observations: Tensor) -> None:
        """Take the background out of images, and standardise features that are no flags."""
        x = self.arrange(observations).float()
        if self.spec.kind == "vector":
            spread = x.std(0, correction=0)
            leave = ((x == 0) | (x == 1)).all(0) | (spread < 1e-6)
            self.centre.copy_(torch.where(leave & (x[0].abs() <= 1), 0, x.mean(0)))
            self.scale.copy_(torch.where(leave, 1, 1 / spread))
        else:
            self.centre.copy_(x.median(0).values)
            if (span := x.max() - x.min()) > 0:
                self.scale.copy_(4 / span)


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise on the weights (Fortunato et al. 2018), drawn for each row."""

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__(inputs, outputs)
        self.weight_sigma = nn.Parameter(torch.full_like(self.weight, sigma / math.sqrt(inputs)))
        self.bias_sigma = nn.Parameter(torch.full_like(self.bias, sigma / math.sqrt(inputs)))
        self.noisy = True

    def forward(self, x: Tensor) -> Tensor:
        mean = super().forward(x)
        if not self.noisy:
            return mean
        spread = functional.linear(x * _noise_like(x), self.weight_sigma, self.bias_sigma)
        return mean + spread * _noise_like(mean)


def _noise_like(x: Tensor) -> Tensor:
    noise = torch.randn_like(x)
    return noise.abs().sqrt().copysign(noise)
