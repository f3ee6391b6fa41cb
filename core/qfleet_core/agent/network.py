"""The Q-network: an input layer, a torso, hidden layers and a head."""

import torch
from torch import Tensor, nn

from qfleet_core.agent.heads import make_head
from qfleet_core.agent.input_layer import InputLayer
from qfleet_core.agent.layers import NoisyLinear, hidden_layers, initialise
from qfleet_core.agent.parts import is_capturable
from qfleet_core.agent.torsos import torso_of
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.roles import Weights
from qfleet_core.settings.config import Config


class QNetwork(nn.Module):
    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__()
        torso = torso_of(config)
        self.input = InputLayer(spec, torso.pooling(spec.input_shape), config.normalize)
        self.torso = torso.build(self.input.shape)
        with torch.no_grad():
            features = self.torso.eval()(torch.zeros(2, *self.input.shape))[0].numel()
        self.dense = hidden_layers(config, features, torso.sparse_features)
        self.head = make_head(config, (features, *config.hidden)[-1], spec.actions)
        initialise(self.head, config.init_std and config.init_std[1])
        self.capturable = torso.capturable and is_capturable(self.head)
        self.eval()

    def forward(self, observations: Tensor) -> Tensor:
        """Q-values [batch, actions]."""
        return self.head.q_values(self.outputs(self.input(observations)))

    def outputs(self, x: Tensor) -> Tensor:
        """The head's, from those of the input layer."""
        features = self.dense(self.torso(x).flatten(1))
        if not torch.is_autocast_enabled(x.device.type):
            return self.head(features)
        # Actions differ by less than bf16 resolves, so the head stays in fp32.
        with torch.autocast(x.device.type, enabled=False):
            return self.head(features.float())

    def set_noise(self, on: bool) -> "QNetwork":
        for layer in self.modules():
            if isinstance(layer, NoisyLinear):
                layer.noisy = on and layer.has_noise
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
