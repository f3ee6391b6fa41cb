"""Runs the updates of a draw, on the CPU."""

from typing import NamedTuple

import numpy as np
import torch

from qfleet_core.roles import Weights
from qfleet_core.spec import Spec
from qfleet_core.td import Batch
from qfleet_learner.update import DQN
from qfleet_replay.draw import Draw


class Lesson(NamedTuple):
    """What the updates of one draw gave."""

    draw: Draw
    losses: np.ndarray
    priorities: np.ndarray


class Engine:
    def __init__(self, dqn: DQN, spec: Spec, updates: int) -> None:
        self.updates = updates
        self._dqn = dqn
        self._spec = spec
        self._batch_size = dqn.config.batch_size
        # One batch at a time, so that the observations are still in the cache when they are used.
        self._observations = np.empty((2, self._batch_size, *spec.shape), spec.dtype)

    def learn(self, draw: Draw, beta: float) -> list[Lesson]:
        """Start this draw's updates. Returns the lessons that are complete by now."""
        s_tm1, s_t = torch.from_numpy(self._observations)
        losses, priorities = [], []
        columns = zip(*map(torch.from_numpy, self._columns(draw, beta)), strict=True)
        for i, (a_tm1, r_t, discount_t, weight) in enumerate(columns):
            draw.decode(self._spec, i * self._batch_size, *self._observations)
            loss, priority = self._dqn.update(Batch(s_tm1, a_tm1, r_t, discount_t, s_t, weight))
            self._count_update()
            losses.append(loss)
            priorities.append(priority)
        return [Lesson(draw, torch.stack(losses).numpy(), torch.cat(priorities).float().numpy())]

    def finish(self) -> list[Lesson]:
        """Wait for the lessons that are still under way."""
        return []

    def weights_soon(self) -> Weights | None:
        """A recent copy of the weights, or None if it takes a moment: then ask again."""
        return self._dqn.online.weights(self.updates)

    def _count_update(self) -> None:
        self.updates += 1
        self._dqn.after_update(self.updates)

    def _columns(self, draw: Draw, beta: float) -> tuple[np.ndarray, ...]:
        """Actions, rewards, discounts and weights, each [batches, batch_size]."""
        rows = draw.rows.reshape(-1, self._batch_size)
        return (
            rows["action"].astype(np.int64),
            rows["reward"].copy(),
            rows["discount"].copy(),
            draw.weights(beta, self._batch_size),
        )
