"""Any Gymnasium environment with discrete actions."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from qfleet_actors.envs.base import Outcome
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError

MAX_ACTIONS = 2**16
MAX_OBSERVATION_BYTES = 2**22


class GymEnv:
    def __init__(self, env: gymnasium.Env, seed: int) -> None:
        self.env = env
        self.spec = describe(env)
        self.reward_threshold = env.spec.reward_threshold if env.spec else None
        self.time_limit = env.spec.max_episode_steps if env.spec else None
        self._seed: int | None = seed

    def reset(self) -> np.ndarray:
        observation, _ = self.env.reset(seed=self._seed)
        self._seed = None
        return self.frame_of(observation)

    def step(self, action: int) -> Outcome:
        observation, reward, terminated, truncated, _ = self.env.step(
            action + self.spec.first_action
        )
        score = float(reward)
        if not math.isfinite(score):
            raise QfleetError(f"The environment gave a reward of {score}.")
        over = bool(terminated or truncated)
        return Outcome(self.frame_of(observation), score, score, bool(terminated), over)

    def frame_of(self, observation: Any) -> np.ndarray:
        if self.spec.flattened:
            observation = spaces.flatten(self.env.observation_space, observation)
        return as_frame(observation, self.spec)

    def render(self) -> np.ndarray | None:
        picture: Any = self.env.render() if self.env.render_mode == "rgb_array" else None
        return None if picture is None else np.asarray(picture)

    def close(self) -> None:
        self.env.close()


def as_frame(observation: Any, spec: Spec) -> np.ndarray:
    frame = np.array(observation, spec.dtype, order="C", ndmin=1)  # a copy: buffers get reused
    if frame.shape != spec.shape:
        raise QfleetError(f"An observation has the shape {frame.shape}, not {spec.shape}.")
    return frame


def describe(env: gymnasium.Env) -> Spec:
    actions, space = env.action_space, env.observation_space
    if not isinstance(actions, spaces.Discrete):
        advice = "bin them" if isinstance(actions, spaces.Box) else "number the combinations"
        kind = "continuous" if isinstance(actions, spaces.Box) else "not one discrete choice"
        raise QfleetError(
            f"The actions are {kind}: {actions}. Q-learning takes a maximum over all actions, "
            f"so it needs a Discrete space. A gymnasium.ActionWrapper can {advice}."
        )
    if actions.n > MAX_ACTIONS:
        raise QfleetError(f"There are {actions.n:,} actions, and the limit is {MAX_ACTIONS:,}.")
    if not space.is_np_flattenable:
        raise QfleetError(f"Observations need a fixed size, which {space} does not have.")
    spec = Spec(actions=int(actions.n), first_action=int(actions.start), **_observations(space))
    if spec.frame_bytes > MAX_OBSERVATION_BYTES:
        raise QfleetError(
            f"An observation takes {spec.frame_bytes:,} bytes, and the limit is "
            f"{MAX_OBSERVATION_BYTES:,}. Shrink it with a wrapper."
        )
    return spec


def _observations(space: gymnasium.Space) -> dict[str, Any]:
    if not isinstance(space, spaces.Box):
        size = int(spaces.flatdim(space))
        return {"kind": "vector", "shape": (size,), "dtype": "float32", "flattened": True}
    shape = tuple(map(int, space.shape)) or (1,)
    dtype = "uint8" if space.dtype in (np.uint8, np.bool_) else "float32"
    channels_last = len(shape) >= 3 and shape[-1] <= min(shape[-3:-1]) and shape[-1] != shape[-2]
    sides = shape[-3:-1] if channels_last else shape[-2:]
    # A table of a few rows, such as stacked vectors, is no picture.
    if len(shape) < 2 or min(sides) < (5 if len(shape) > 2 else 8):
        return {"kind": "vector", "shape": shape, "dtype": dtype}
    peak = max(abs(float(space.low.min())), abs(float(space.high.max())))
    return {
        "kind": "image",
        "shape": shape,
        "dtype": dtype,
        "channels_last": channels_last,
        "pixel_range": peak if 0 < peak < 2**16 else 1.0,
    }
