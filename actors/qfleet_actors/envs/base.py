"""What an actor needs of an environment."""

from typing import NamedTuple, Protocol

import numpy as np

from qfleet_core.data.spec import Spec


class Outcome(NamedTuple):
    frame: np.ndarray  # the caller's to keep
    score: float  # the true reward
    reward: float  # what is learned from
    terminal: bool  # no value lies beyond this step. A lost life may count; a time limit never
    over: bool  # the episode has ended, for any reason


class Env(Protocol):
    spec: Spec
    reward_threshold: float | None  # the score that counts as solved, if one is registered
    time_limit: int | None  # in steps, if one is known

    def reset(self) -> np.ndarray: ...

    def step(self, action: int) -> Outcome:
        """Actions count from 0."""

    def render(self) -> np.ndarray | None:
        """An RGB picture, if the environment draws one."""

    def close(self) -> None: ...
