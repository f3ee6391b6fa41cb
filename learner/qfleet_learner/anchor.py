"""Holds a fine-tuned policy near the one that it started from (after Schmitt et al. 2018).

An agent that plays well sees no failures, so nothing else keeps its small action gaps in order.
"""

import copy

import torch
from torch import Tensor

from qfleet_core.agent import td
from qfleet_core.agent.heads import ValueHead
from qfleet_core.agent.network import QNetwork, legal_in
from qfleet_core.agent.packed import Inputs
from qfleet_core.settings.config import Config


class Anchor:
    def __init__(self, config: Config, online: QNetwork) -> None:
        self.network = copy.deepcopy(online).requires_grad_(False).set_noise(False).eval()
        self._config = config
        self._weight = online.head.weight.new_zeros(())  # a tensor, so that a graph follows

    def follow(self, updates: int) -> None:
        self._weight.fill_(self._config.anchor * max(0, 1 - updates / self._config.anchor_updates))

    def loss(self, x_tm1: Tensor | Inputs, out_tm1: Tensor, online: QNetwork) -> Tensor:
        """The cross-entropy of softmax(Q) with the old policy's action."""
        with torch.no_grad():
            old_actions = self.network.q_values(x_tm1).argmax(1)
        q_tm1 = online.head.q_values(out_tm1)
        if isinstance(online.head, ValueHead):
            q_tm1 = online.head.in_units(q_tm1)
        return -self._weight * td.take(td.log_policy(q_tm1, 1, legal_in(x_tm1)), old_actions)
