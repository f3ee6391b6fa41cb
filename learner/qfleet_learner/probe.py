"""A fixed set of states from the warm-up. Their mean max Q is steadier than the score."""

import time

import torch
from torch import Tensor

from qfleet_core.agent.network import QNetwork

_MAX_BYTES = 2**20
_SECONDS = 2.0


class Probe:
    def __init__(self, network: QNetwork) -> None:
        self.states: Tensor | None = None
        self.gauges: dict[str, float] = {}
        self._network = network
        self._due_at = 0.0

    def keep(self, states: Tensor) -> None:
        self.states = states[: max(16, _MAX_BYTES // states[0].nbytes)].clone()

    def measure(self, *, now: bool = False) -> None:
        """Unless it is asked for `now`, it takes no more than 1% of the time."""
        if self.states is None or not (now or time.monotonic() >= self._due_at):
            return
        started = time.monotonic()
        # Measuring must not change the run: no noise is drawn and no running statistic moves.
        with torch.no_grad():
            q_values = self._network.set_noise(False).eval()(self.states)
        self._network.set_noise(True).train()
        self.gauges = {"mean_max_q": float(q_values.amax(1).mean())}
        self._due_at = started + _SECONDS + min(10, 100 * (time.monotonic() - started))
