"""Any Gymnasium environment with discrete actions."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np

from qfleet_actors.envs import actions
from qfleet_actors.envs.base import Outcome
from qfleet_actors.envs.observations import FrameReader
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)


class GymEnv:
    def __init__(self, env: gymnasium.Env, spec: Spec, seed: int) -> None:
        self.env = env
        self.spec = spec
        self.reader = FrameReader(spec, env.observation_space)
        self.observation: Any = None  # the last one, as it was given
        self.info: Any = None
        self.legal: np.ndarray | None = None
        self._actions = spec.action_table()
        self._seed: int | None = seed

    def reset(self) -> np.ndarray:
        observation, info = reset(self.env, self._seed)
        self._seed = None
        return self._frame(observation, info, over=False)

    def step(self, action: int) -> Outcome:
        choice = self._actions[action]
        result = self.env.step(choice.copy() if self.spec.factors else int(choice))
        if len(result) != 5:
            raise old_api(f"The environment's step returns {len(result)} values")
        observation, reward, terminated, truncated, info = result
        score, over = _reward(reward), bool(terminated or truncated)
        frame = self._frame(observation, info, over)
        numbers = dict(_numbers_in(info)) if info else None
        return Outcome(frame, score, score, bool(terminated), over, numbers)

    def _frame(self, observation: Any, info: Any, over: bool) -> np.ndarray:
        self.observation, self.info = observation, info
        if self.spec.mask:
            self.legal = self._legal(observation, info, over)
        return self.reader.frame(observation, self.legal)

    def _legal(self, observation: Any, info: Any, over: bool) -> np.ndarray:
        assert self.spec.mask
        mask = actions.given_mask(self.spec.mask, self.env, observation, info)
        legal = None if mask is None else actions.legal_actions(mask, self.spec)
        if legal is not None and legal.any():
            return legal
        if over:  # no action follows, so environments often give no mask here
            return np.ones(self.spec.actions, bool)
        problem = "is missing" if legal is None else "allows no action"
        raise QfleetError(
            f"{actions.PLACES[self.spec.mask]} {problem}, and the episode is not over. "
            "Give a mask with a legal action at every step, or set action_mask=false."
        )

    def render(self) -> np.ndarray | None:
        picture: Any = self.env.render() if self.env.render_mode == "rgb_array" else None
        return None if picture is None else np.asarray(picture)

    def close(self) -> None:
        self.env.close()


def reset(env: gymnasium.Env, seed: int | None) -> tuple[Any, Any]:
    if seed is not None:  # for environments that sample from their own spaces
        env.action_space.seed(seed)
        env.observation_space.seed(seed)
    try:
        result = env.reset(seed=seed)
    except TypeError as error:
        if "reset() got an unexpected keyword" not in str(error):
            raise
        raise old_api("The environment's reset takes no seed or no options") from error
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
        raise old_api("The environment's reset returns no info")
    return result


def old_api(sign: str) -> QfleetError:
    return QfleetError(
        f"{sign}, as in Gym's old API. Subclass gymnasium.Env, let reset(seed=None, options=None) "
        "return (observation, info), and step (observation, reward, terminated, truncated, info)."
    )


def _reward(reward: Any) -> float:
    try:
        score = float(reward if isinstance(reward, _NUMBERS) else np.asarray(reward).item())
    except ValueError, TypeError:
        score = math.nan
    if not math.isfinite(score):
        raise QfleetError(
            f"The environment gave a reward of {reward!s:.60}, not one finite number."
        )
    return score


def _numbers_in(info: Mapping, prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in info.items():
        if isinstance(value, _NUMBERS) or (
            isinstance(value, np.ndarray) and value.size == 1 and value.dtype.kind in "biuf"
        ):
            number = float(value.item() if isinstance(value, np.ndarray) else value)
            if math.isfinite(number):
                yield f"{prefix}{key}", number
        elif isinstance(value, dict) and not prefix:
            yield from _numbers_in(value, f"{key}/")
