"""When the learner's state becomes a checkpoint, and how it comes back from one."""

import time

import numpy as np
import torch

from qfleet_core.agent.network import as_arrays
from qfleet_core.errors import QfleetError
from qfleet_core.roles import AVERAGE
from qfleet_learner.checkpoint import Checkpoint
from qfleet_learner.divergence import diverged
from qfleet_learner.probe import Probe
from qfleet_learner.update import DQN


class Checkpointer:
    def __init__(self, dqn: DQN, probe: Probe) -> None:
        self._dqn = dqn
        self._probe = probe
        self._taken_at = time.monotonic()
        self._taken_updates: int | None = None
        self._unsent: list[Checkpoint] = []  # the newest, until a report has carried it off

    def take(self, updates: int, *, now: bool = False) -> None:
        due = now or time.monotonic() - self._taken_at >= self._dqn.config.checkpoint_every
        if not due or updates == self._taken_updates:
            return
        probe = {} if self._probe.states is None else {"probe": self._probe.states}
        arrays = as_arrays(self._dqn.state() | probe)
        if any(np.isnan(array).any() for array in arrays.values()):
            raise diverged("The weights are", updates)
        self._unsent = [Checkpoint(arrays, {"updates": updates})]
        self._taken_at, self._taken_updates = time.monotonic(), updates

    def collect(self) -> list[Checkpoint]:
        unsent, self._unsent = self._unsent, []
        return unsent

    def restore(self, checkpoint: Checkpoint) -> None:
        """One that has only the weights leaves the optimiser fresh, and serves every network."""
        weights_only = all(name.startswith("online.") for name in checkpoint.arrays)
        for name, tensor in self._dqn.state().items():
            if weights_only and name.startswith("optimizer."):
                continue
            if weights_only or (name.startswith(AVERAGE) and name not in checkpoint.arrays):
                name = "online." + name.partition(".")[2]
            saved = checkpoint.arrays.get(name)
            if saved is None or saved.shape != tensor.shape:
                raise QfleetError(f"The checkpoint does not fit the network: see {name}.")
            tensor.copy_(torch.tensor(saved))
        if "probe" in checkpoint.arrays:
            self._probe.states = torch.tensor(checkpoint.arrays["probe"], device=self._dqn.device)
