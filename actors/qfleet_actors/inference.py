"""Q-values for acting, from NumPy to NumPy."""

import numpy as np
import torch

from qfleet_core.network import QNetwork
from qfleet_core.roles import Weights


class Inference:
    """The network as it is, in full precision."""

    def __init__(self, network: QNetwork) -> None:
        self.network = network

    def load(self, weights: Weights) -> None:
        self.network.load(weights)

    def __call__(self, observations: np.ndarray) -> np.ndarray:
        with torch.inference_mode():
            return self.network(torch.from_numpy(observations)).numpy()
