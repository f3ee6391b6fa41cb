"""Runs the updates of a draw, on the CPU."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qfleet_core.agent.td import Batch
from qfleet_core.data.spec import Spec
from qfleet_core.heartbeat import beat
from qfleet_core.kernels.cpu_graph import CpuGraph
from qfleet_core.roles import Weights
from qfleet_learner.update import DQN
from qfleet_replay.draw import Draw


class UpdateResult(NamedTuple):
    """What the updates of one draw gave."""

    draw: Draw
    losses: np.ndarray
    priorities: np.ndarray


class Engine:
    def __init__(self, dqn: DQN, spec: Spec, updates: int) -> None:
        self.updates = updates
        dqn.set_ramp(updates)
        self._dqn = dqn
        self._spec = spec
        self._batch_size = dqn.config.batch_size
        # One batch at a time, so that the observations are still in the cache when they are used.
        s_tm1, s_t = torch.from_numpy(np.zeros((2, self._batch_size, *spec.shape), spec.dtype))
        r_t, discount_t, weight = torch.zeros(3, self._batch_size)
        batch = Batch(s_tm1, r_t.long(), r_t, discount_t, s_t, weight)
        self._input = Batch(*(tensor.to(dqn.device) for tensor in batch))
        self._update_on_input: Callable[[], tuple[Tensor, Tensor]] = lambda: dqn.update(self._input)
        if dqn.device.type == "cpu" and dqn.capturable and dqn.online.input.overhead_bound:
            self._update_on_input = CpuGraph(self._update_on_input)

    def learn(self, draw: Draw, beta: float) -> list[UpdateResult]:
        """Start this draw's updates. Returns the results that are complete by now."""
        s_tm1, a_tm1, r_t, discount_t, s_t, weight = (tensor.numpy() for tensor in self._input)
        columns = self._columns(draw, beta)
        losses, priorities = np.empty(len(columns[0])), np.empty(columns[0].shape, np.float32)
        for i, batch in enumerate(zip(*columns, strict=True)):
            a_tm1[:], r_t[:], discount_t[:], weight[:] = batch
            draw.decode(self._spec, i * self._batch_size, s_tm1, s_t)
            loss, new_priorities = self._update_on_input()
            losses[i], priorities[i] = loss.item(), new_priorities.float().numpy()
            self._count_update()
        return [UpdateResult(draw, losses, priorities.reshape(-1))]

    def finish(self) -> list[UpdateResult]:
        """Wait for the results that are still under way."""
        return []

    def weights_soon(self) -> Weights | None:
        """A recent copy of the weights, or None if it takes a moment: then ask again."""
        return self._dqn.weights(self.updates)

    def _count_update(self) -> None:
        self.updates += 1
        beat()
        self._dqn.after_update(self.updates)

    def _columns(self, draw: Draw, beta: float) -> tuple[np.ndarray, ...]:
        """Actions, rewards, discounts and weights, each [batches, batch_size]."""
        rows = draw.rows.reshape(-1, self._batch_size)
        return (
            rows["action"],
            rows["reward"],
            rows["discount"],
            draw.weights(beta, self._batch_size),
        )
