"""Acting in 8-bit integers, for as long as the actions are as good as those of fp32."""

import numpy as np
import torch

from qfleet_actors.inference import Inference
from qfleet_actors.int8.audit import MOST_LOST, Audit
from qfleet_actors.int8.program import Program
from qfleet_actors.int8.rounding import Calibration
from qfleet_core.agent.network import QNetwork
from qfleet_core.roles import Weights

_STEPS_BETWEEN_AUDITS = 4096
_FEWEST_BATCHES = 32  # between two loads, and between two audits once they have spread out
_SPREAD = 4  # the first audits come soon, each gap this many times the last


class QuantizedInference(Inference):
    """For batches of one size. Each result overwrites the last."""

    def __init__(self, network: QNetwork, batch_size: int, gamma: float) -> None:
        super().__init__(network.requires_grad_(False))
        # A load costs about as much as 50 steps.
        self.steps_between_loads = max(2048, _FEWEST_BATCHES * batch_size)
        self._longest_gap = max(_STEPS_BETWEEN_AUDITS // batch_size, _FEWEST_BATCHES)
        self._gap = self._until_audit = 1  # in batches
        self._audit, self._calibration = Audit(gamma), Calibration()
        self._program: Program | None = None
        self._convertible = True

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self._program = None

    @torch.no_grad()
    def __call__(self, observations: np.ndarray) -> np.ndarray:
        if not self._convertible:
            return super().__call__(observations)
        try:
            return self._in_8_bits(observations)
        except Exception as error:  # ONNX Runtime's have no other base in common
            exact = super().__call__(observations)  # a fault of the network's own is raised here
            self._convertible, self._program, self.steps_between_loads = False, None, 0
            reason = str(error).strip().partition("\n")[0]
            self.events.append(f"An actor runs this network in fp32, not in 8 bits: {reason:.200}.")
            return exact

    def _in_8_bits(self, observations: np.ndarray) -> np.ndarray:
        self._until_audit -= 1
        # While 8 bits are off, a program is compiled only for the next batch's audit.
        if not self._audit.passes and self._until_audit > 1:
            return super().__call__(observations)
        if self._program is None:
            self._program = Program(self.network, torch.from_numpy(observations), self._calibration)
        elif self._until_audit <= 0:
            return self._audited(self._program, observations)
        else:
            self._program.run(torch.from_numpy(observations))
        return self._program.q_values.numpy()

    def _audited(self, program: Program, observations: np.ndarray) -> np.ndarray:
        """On later states than the calibration saw, so that a range that is too narrow shows."""
        with torch.random.fork_rng(devices=[]):  # both draw the same noise
            program.run(torch.from_numpy(observations))
        exact, audit, passed = super().__call__(observations), self._audit, self._audit.passes
        audit.add(exact, program.q_values.numpy())
        if passed and not audit.passes:
            self.events.append(
                f"An actor goes back to fp32: in 8 bits its actions lost {audit.lost_share:.1%} of "
                f"what they gain over random ones, and may lose {MOST_LOST:.0%}."
            )
        elif audit.passes and not passed:
            self.events.append("An actor goes on in 8 bits, whose actions are good enough again.")
        self._gap = self._until_audit = min(_SPREAD * self._gap, self._longest_gap)
        if self._gap < self._longest_gap or audit.lost_share > MOST_LOST / 2:
            self._program = None  # calibrate on more states
        return exact
