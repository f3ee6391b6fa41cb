"""The target network, and the ways in which it follows the online one."""

import copy

import torch
from torch import Tensor

from qfleet_core.agent.network import QNetwork
from qfleet_core.settings.config import Config


class Target:
    """The plain one is the online network itself (Mnih et al. 2013)."""

    def __init__(self, config: Config, online: QNetwork) -> None:
        self._config = config
        self.network = online

    def in_each_update(self) -> None:
        """This may be captured in a graph."""

    def after_update(self, updates: int) -> None:
        pass

    def sync(self) -> None:
        pass

    def state(self) -> dict[str, Tensor]:
        return {}


class _Copy(Target):
    def __init__(self, config: Config, online: QNetwork) -> None:
        super().__init__(config, copy.deepcopy(online).requires_grad_(False).eval())
        self._pairs = list(zip(self.state().values(), online.state_dict().values(), strict=True))

    def sync(self) -> None:
        for follower, leader in self._pairs:
            follower.copy_(leader)

    def state(self) -> dict[str, Tensor]:
        return self.network.state_dict()


class HardCopy(_Copy):
    def after_update(self, updates: int) -> None:
        if updates % self._config.target_every == 0:
            self.sync()


class PolyakAverage(_Copy):
    def in_each_update(self) -> None:
        for follower, leader in self._pairs:
            if torch.is_floating_point(follower):
                follower.lerp_(leader, self._config.tau)
            else:
                follower.copy_(leader)


def make_target(config: Config, online: QNetwork) -> Target:
    return {"hard": HardCopy, "polyak": PolyakAverage, "off": Target}[config.target](config, online)
