"""Several environments side by side, with their observations in one array for the network."""

import numpy as np

from qfleet_actors.envs.base import Env, Outcome
from qfleet_actors.envs.catalog import make_env
from qfleet_core.errors import QfleetError
from qfleet_core.heartbeat import beat
from qfleet_core.settings.config import Config


class EnvBatch:
    def __init__(self, config: Config, count: int, rng: np.random.Generator) -> None:
        self.envs: list[Env] = []
        for seed in rng.integers(2**31, size=count).tolist():
            self.envs.append(make_env(config, seed))
            beat()
        self.spec = self.envs[0].spec
        self.observations = np.zeros((count, *self.spec.shape), self.spec.dtype)
        self.scores = [0.0] * count  # of the episodes under way

    def reset(self, i: int) -> np.ndarray:
        """Start an episode. Its first frame fills the whole stack."""
        self.observations[i] = frame = self.envs[i].reset()
        self.scores[i] = 0.0
        beat()
        return frame

    def step(self, i: int, action: int) -> Outcome:
        outcome = self.envs[i].step(action)
        self.scores[i] += outcome.score
        beat()
        if self.spec.stack > 1:
            stack = self.observations[i].reshape(-1)  # NumPy shifts a flat array in place
            stack[: -outcome.frame.size] = stack[outcome.frame.size :]
            self.observations[i, -1] = outcome.frame
        else:
            self.observations[i] = outcome.frame
        return outcome

    def close(self) -> None:
        for env in self.envs:
            env.close()


def require_finite(observations: np.ndarray) -> None:
    if observations.dtype != np.uint8 and not np.isfinite(observations).all():
        raise QfleetError("The environment gave an observation that is NaN or infinite.")
