"""The Q-network: input scaling, a torso, dense layers and a head."""

import torch
from torch import Tensor, nn

from qfleet_core.agent.convolutions import SparseTorso, make_torso, pooling_for
from qfleet_core.agent.layers import Input, NoisyLinear, SparseLinear
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.roles import Weights
from qfleet_core.settings.config import Config


class QNetwork(nn.Module):
    support: Tensor

    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__()
        self.actions = spec.actions
        self.dueling = config.dueling
        self.distribution = config.distribution
        self.atoms = 1 if config.distribution == "off" else config.atoms
        support = torch.linspace(config.v_min, config.v_max, self.atoms)
        self.register_buffer("support", support, persistent=False)

        self.input = Input(spec, pooling_for(config.network, spec.input_shape), config.normalize)
        self.torso = make_torso(config.network, self.input.shape)
        with torch.no_grad():
            width = self.torso.eval()(torch.zeros(2, *self.input.shape))[0].numel()
        self.dense = nn.Sequential()
        dense_std, head_std = config.init_std or (None, None)
        for units in config.hidden:
            sparse = isinstance(self.torso, SparseTorso) and not self.dense
            self.dense.append(_linear(width, units, config.noise, dense_std, sparse))
            if config.layer_norm:
                self.dense.append(nn.LayerNorm(units))
            self.dense.append(nn.ReLU() if config.activation == "relu" else nn.Tanh())
            width = units
        outputs = (spec.actions + config.dueling) * self.atoms
        self.head = _linear(width, outputs, config.noise, head_std)
        self.eval()

    def forward(self, observations: Tensor) -> Tensor:
        """Q-values [batch, actions]."""
        return self.expectation(self.outputs(self.input(observations)))

    def outputs(self, x: Tensor) -> Tensor:
        """From `input`: Q-values [batch, actions], or a distribution [batch, actions, atoms]."""
        return self.read_out(self.dense(self.torso(x).flatten(1)))

    def read_out(self, features: Tensor) -> Tensor:
        if torch.is_autocast_enabled(features.device.type):
            # Actions differ by less than bf16 resolves, so the head stays in fp32.
            with torch.autocast(features.device.type, enabled=False):
                return self.read_out(features.float())
        out = self.head(features)
        if self.distribution != "off":
            out = out.unflatten(1, (-1, self.atoms))
        if self.dueling:
            value, advantages = out.split_with_sizes([1, self.actions], dim=1)
            out = advantages + (value - advantages.mean(1, keepdim=True))
        return out

    def expectation(self, outputs: Tensor) -> Tensor:
        if self.distribution == "c51":
            return (outputs.softmax(2) * self.support).sum(2)
        return outputs.mean(2) if self.distribution == "quantile" else outputs

    def set_noise(self, on: bool) -> "QNetwork":
        for layer in self.modules():
            if isinstance(layer, NoisyLinear):
                layer.noisy = on
        return self

    def weights(self, version: int) -> Weights:
        state = self.state_dict()
        return Weights(version, {k: v.to("cpu", copy=True).numpy() for k, v in state.items()})

    def load(self, weights: Weights) -> None:
        """For a network on the CPU. It copies through NumPy, as the arrays may be read-only."""
        state = self.state_dict()
        if {k: v.shape for k, v in state.items()} != {
            k: v.shape for k, v in weights.arrays.items()
        }:
            raise QfleetError("The weights do not fit the network. Has its code changed?")
        for name, tensor in state.items():
            tensor.numpy()[...] = weights.arrays[name]


def _linear(
    inputs: int, outputs: int, noise: float, std: float | None, sparse: bool = False
) -> nn.Linear:
    plain = SparseLinear if sparse and outputs <= SparseLinear.MAX_OUTPUTS else nn.Linear
    layer = NoisyLinear(inputs, outputs, noise) if noise else plain(inputs, outputs)
    if std:
        nn.init.normal_(layer.weight, std=std)
        nn.init.zeros_(layer.bias)
    return layer
