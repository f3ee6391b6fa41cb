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
    info: dict[str, float] | None = None  # the numbers in it


Result = tuple[int, Outcome | np.ndarray]  # which environment, and its step or its first frame


class Env(Protocol):
    spec: Spec
    legal: np.ndarray | None  # a bool for each action, if it has a mask

    def reset(self) -> np.ndarray: ...

    def step(self, action: int) -> Outcome:
        """Actions count from 0."""

    def render(self) -> np.ndarray | None:
        """An RGB picture, if the environment draws one."""

    def close(self) -> None: ...


def random_action(env: Env, rng: np.random.Generator) -> int:
    return int(rng.choice(env.spec.actions if env.legal is None else env.legal.nonzero()[0]))
