"""Fits the network to the units of the environment's observations and rewards."""

import numpy as np
import torch
from torch import Tensor

from qfleet_core.agent.heads import ValueHead
from qfleet_core.data.spec import Spec
from qfleet_learner.prefetcher import states_in_a_look
from qfleet_learner.update import DQN
from qfleet_replay.draw import Draw

_UPDATES_BETWEEN_LOOKS = 100
_OUTGROWN = 2.0  # rewards this many times as large as were known get a new unit
_UNIT = 0.2  # of a typical reward. With more, the head's noise hides small gaps between actions


class Calibration:
    def __init__(self, dqn: DQN, spec: Spec) -> None:
        self._dqn = dqn
        self._spec = spec
        average = [dqn.average.network] if dqn.average else []
        self._networks = list(dict.fromkeys([dqn.online, dqn.target.network, *average]))
        self._heads = [n.head for n in self._networks if isinstance(n.head, ValueHead)]
        self._scales_rewards = dqn.config.scale_rewards and self._heads
        self._unit = self._heads[0].known_unit() if self._scales_rewards else 0.0
        self._looked_at = 0

    def start(self, draw: Draw) -> Tensor:
        """On a draw from the warm-up. Returns its states."""
        states = self._states(draw)
        if self._dqn.config.normalize and not self._dqn.config.from_run:
            self._dqn.online.input.fit(states)
            self._share_input()
        return states

    def follow(self, draw: Draw, updates: int) -> None:
        """Before each draw is learned from."""
        if self._scales_rewards:
            self._follow_rewards(draw.rows["reward"])
        running = self._dqn.config.normalize == "running"
        if running and updates // _UPDATES_BETWEEN_LOOKS != self._looked_at:
            self._looked_at = updates // _UPDATES_BETWEEN_LOOKS
            self._dqn.online.input.widen(self._states(draw))
            self._share_input()

    def _share_input(self) -> None:
        for network in self._networks[1:]:
            network.input.load_state_dict(self._dqn.online.input.state_dict())

    def _follow_rewards(self, rewards: np.ndarray) -> None:
        """The unit follows the root mean square of the rewards that are not 0. It only grows."""
        paid = rewards[rewards != 0].astype(np.float64)
        unit = _UNIT * float(np.sqrt(paid @ paid / max(1, len(paid))))
        if unit > _OUTGROWN * self._unit:
            self._unit = unit
            for head in self._heads:
                head.set_unit(unit)

    def _states(self, draw: Draw) -> Tensor:
        count = min(len(draw), states_in_a_look(self._spec))
        states = np.empty((2, count, *self._spec.shape), self._spec.dtype)
        draw.decode(self._spec, 0, *states)
        return torch.from_numpy(states[0]).to(self._dqn.device)
