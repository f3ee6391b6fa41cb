"""A running average of the online weights. It lacks the noise of the last few minibatches."""

import copy

import torch

from qfleet_core.agent.network import QNetwork

_EVERY = 4  # updates; following each one would cost more and change little
_EARLY_SHARE = 0.1  # of the updates so far, which is as far back as the average reaches


class WeightAverage:
    def __init__(self, online: QNetwork, span: int) -> None:
        self.network = copy.deepcopy(online).requires_grad_(False)
        self._online = online
        self._span = span

    @torch.no_grad()
    def follow(self, updates: int) -> None:
        if updates % _EVERY:
            return
        step = min(1, _EVERY / min(self._span, _EARLY_SHARE * updates))
        ours, online = self.network, self._online
        torch._foreach_lerp_(list(ours.parameters()), list(online.parameters()), step)
        torch._foreach_copy_(list(ours.buffers()), list(online.buffers()))
