"""The Q-network: an input layer, a torso, hidden layers and a head."""

import functools

import numpy as np
import torch
from torch import Tensor, nn

from qfleet_core.agent import td
from qfleet_core.agent.heads import make_head
from qfleet_core.agent.implicit_quantiles import ImplicitQuantiles
from qfleet_core.agent.input_layer import InputLayer
from qfleet_core.agent.layers import NoisyLinear, hidden_layers, initialise
from qfleet_core.agent.packed import Inputs, JoinedTorsos, PackedInput
from qfleet_core.agent.parts import is_capturable
from qfleet_core.agent.running_input import RunningFeatures, RunningPictures
from qfleet_core.agent.torsos import torso_of
from qfleet_core.data.spec import Part, Spec
from qfleet_core.errors import QfleetError
from qfleet_core.roles import Weights
from qfleet_core.settings.config import Config


class QNetwork(nn.Module):
    def __init__(self, config: Config, spec: Spec) -> None:
        super().__init__()
        torso = torso_of(config)
        self.input: InputLayer | PackedInput
        self.torso: nn.Module
        if spec.packed:
            self.input = PackedInput(spec, functools.partial(_input_layer, config))
            self.torso = JoinedTorsos(torso, self.input)
        else:
            self.input = _input_layer(config, spec)
            self.torso = torso.build(self.input.shape)
        with torch.no_grad():
            features = self.torso.eval()(self.input.blank(2))[0].numel()
        self.spec = spec
        sparse = torso.sparse_features and not spec.packed
        self.dense = hidden_layers(config, features, sparse, bool(list(self.torso.parameters())))
        self.head = make_head(config, (features, *config.hidden)[-1], spec.actions)
        initialise(self.head, config.init_std and config.init_std[1])
        self.capturable = torso.capturable and is_capturable(self.head)
        self.eval()

    def forward(self, observations: Tensor) -> Tensor:
        """Q-values [batch, actions]. An illegal action's is -inf."""
        return self.q_values(self.input(observations))

    def q_values(self, x: Tensor | Inputs) -> Tensor:
        q_values, legal = self.head.q_values(self._unmasked(x)), legal_in(x)
        return q_values if legal is None else torch.where(legal, q_values, -torch.inf)

    def outputs(self, x: Tensor | Inputs) -> Tensor:
        """The head's, from those of the input layer. No maximum over them breaks the mask."""
        outputs, legal = self._unmasked(x), legal_in(x)
        return outputs if legal is None else td.only_legal(outputs, legal)

    def _unmasked(self, x: Tensor | Inputs) -> Tensor:
        features = self.torso(x).flatten(1)
        device, features = features.device.type, self.dense(features)
        if not torch.is_autocast_enabled(device):
            return self.head(features)
        # Actions differ by less than bf16 resolves, so the head stays in fp32.
        with torch.autocast(device, enabled=False):
            return self.head(features.float())

    def set_noise(self, on: bool) -> QNetwork:
        """Off, nothing is drawn: layers are not noisy, and quantile levels are fixed."""
        for layer in self.modules():
            if isinstance(layer, ImplicitQuantiles):
                layer.random = on
            elif isinstance(layer, NoisyLinear):
                layer.noisy = on and layer.has_noise
        return self

    def weights(self, version: int) -> Weights:
        return Weights(version, as_arrays(self.state_dict()))

    def load(self, weights: Weights) -> None:
        """For a network on the CPU. It copies through NumPy, as the arrays may be read-only."""
        state = self.state_dict()
        if {k: v.shape for k, v in state.items()} != {
            k: v.shape for k, v in weights.arrays.items()
        }:
            raise QfleetError("The weights do not fit the network. Has its code changed?")
        for name, tensor in state.items():
            tensor.numpy()[...] = weights.arrays[name]


def as_arrays(tensors: dict[str, Tensor]) -> dict[str, np.ndarray]:
    """Copies, from any device."""
    return {name: tensor.to("cpu", copy=True).numpy() for name, tensor in tensors.items()}


def legal_in(x: Tensor | Inputs) -> Tensor | None:
    return x.legal if isinstance(x, Inputs) else None


def _input_layer(config: Config, part: Part) -> InputLayer:
    pool = torso_of(config).pooling(part.input_shape) if part.has_images else (1, 1)
    if config.normalize != "running":
        return InputLayer(part, pool, bool(config.normalize))
    return RunningPictures(part, pool) if part.has_images else RunningFeatures(part)
