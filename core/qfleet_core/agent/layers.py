"""Dense layers: the hidden ones of a network, and the kinds that torch does not have."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from qfleet_core.agent.implicit_quantiles import ImplicitQuantiles
from qfleet_core.kernels.scatter import can_scatter
from qfleet_core.kernels.sparse_product import LANES, sparse_product
from qfleet_core.settings.config import Config


def hidden_layers(config: Config, inputs: int, sparse: bool, learned: bool) -> nn.Sequential:
    """The inputs are `sparse` if most are 0, and `learned` unless they are the observation."""
    widths = [inputs, *config.hidden]
    widths[-1] *= 2 if config.dueling_streams else 1  # side by side, they take one product
    if config.distribution != "iqn":
        return _stack(config, widths, sparse)
    # The levels enter before the last layer, but never scale an observation, which may be all 0.
    at = min(max(len(widths) - 2, 0 if learned else 1), len(widths) - 1)
    layers, rest = _stack(config, widths[: at + 1], sparse), _stack(config, widths[at:], False)
    return layers.append(ImplicitQuantiles(widths[at], config.iqn_samples, rest))


def _stack(config: Config, widths: list[int], sparse_inputs: bool) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, units in itertools.pairwise(widths):
        layer: nn.Linear
        if config.noise:
            layer = NoisyLinear(inputs, units, config.noise)
        elif sparse_inputs and units in SparseLinear.WIDTHS:
            layer = SparseLinear(inputs, units)
        else:
            layer = nn.Linear(inputs, units)
        initialise(layer, config.init_std and config.init_std[0])
        layers.append(layer)
        if config.layer_norm:
            layers.append(nn.LayerNorm(units))
        layers.append(nn.ReLU() if config.activation == "relu" else nn.Tanh())
        sparse_inputs = False
    return layers


def initialise(layer: nn.Linear, std: float | None) -> None:
    """Normal weights and zero biases. With no `std`, torch's own stay."""
    if std:
        nn.init.normal_(layer.weight, std=std)
        nn.init.zeros_(layer.bias)


class SparseLinear(nn.Linear):
    """For inputs that come from a ReLU and are mostly 0."""

    WIDTHS = range(LANES, 1024 + 1, LANES)  # its kernels are unrolled over them

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        self.weight = nn.Parameter(self.weight.detach().T.contiguous().T)  # as the kernels read

    def forward(self, x: Tensor) -> Tensor:
        if not can_scatter(x):
            return super().forward(x)
        return sparse_product(x, self.weight.T) + self.bias


class NoisyLinear(nn.Linear):
    """Factorised Gaussian noise on the weights (Fortunato et al. 2018), drawn for each state.

    With a sigma of 0 it is a plain dense layer.
    """

    def __init__(self, inputs: int, outputs: int, sigma: float) -> None:
        super().__init__(inputs, outputs)
        self.noisy = self.has_noise = sigma > 0
        if self.noisy:
            start = sigma / math.sqrt(inputs)
            self.weight_sigma = nn.Parameter(torch.full_like(self.weight, start))
            self.bias_sigma = nn.Parameter(torch.full_like(self.bias, start))

    def forward(self, x: Tensor) -> Tensor:
        mean = super().forward(x)
        if not self.noisy:
            return mean
        spread = functional.linear(x * _noise_like(x), self.weight_sigma, self.bias_sigma)
        return mean + spread * _noise_like(mean)


def _noise_like(x: Tensor) -> Tensor:
    """A state's quantile levels share their noise, or their mean would average it away."""
    noise = torch.randn_like(x if x.dim() == 2 else x[:, :1])
    return noise.abs().sqrt().copysign(noise)
