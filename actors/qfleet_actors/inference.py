"""Q-values for acting, from NumPy to NumPy."""

import functools

import numpy as np
import torch

from qfleet_core.agent.network import QNetwork
from qfleet_core.kernels.cpu_graph import CpuGraph
from qfleet_core.roles import Weights


class Inference:
    """The network as it is, in full precision."""

    steps_between_loads = 0

    def __init__(self, network: QNetwork) -> None:
        self.network = network
        self.events: list[str] = []  # for the user to hear of

    def load(self, weights: Weights) -> None:
        self.network.load(weights)

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return self.network(torch.from_numpy(observations)).numpy()


class CapturedInference(Inference):
    """For batches of one size. Each result overwrites the last."""

    def __init__(self, network: QNetwork, batch_size: int) -> None:
        super().__init__(network.requires_grad_(False))
        spec = network.spec
        self._observations = np.zeros((batch_size, *spec.shape), spec.dtype)
        self._forward = CpuGraph(functools.partial(network, torch.from_numpy(self._observations)))

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        self._observations[:] = observations
        return self._forward().numpy()
