"""A video of one episode."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import numpy as np
from PIL import Image

from qfleet.policy import Policy
from qfleet.results.destination import require_destination
from qfleet.results.encoder import SUFFIXES, encode
from qfleet.results.panel import Panel
from qfleet_actors.envs.atari import Atari
from qfleet_actors.envs.base import Env
from qfleet_actors.envs.batch import EnvBatch
from qfleet_actors.envs.catalog import make_env
from qfleet_actors.envs.gym import GymEnv
from qfleet_actors.evaluator import play
from qfleet_actors.scores import Scores
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically
from qfleet_core.settings.config import Config

_ATARI_FPS = 60
_DEFAULT_FPS = 10


def write_video(policy: Policy, config: Config, path: Path) -> None:
    """Play under `config`'s seed, `eval_epsilon` and `eval_max_steps`, into an .mp4 or a .gif."""
    require_destination(path, *SUFFIXES)
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or pygame complains of a missing display
    config = _drawing(config).replace(eval_episodes=1)
    rng = np.random.default_rng(config.seed)
    with contextlib.closing(EnvBatch(config, 1, rng)) as envs:
        frames = _frames(policy, envs, config, rng)
        video = encode(frames, _fps(envs.envs[0], config), path.suffix.lower())
    write_atomically(path, video)


def _drawing(config: Config) -> Config:
    """The settings that ask the environment to draw, if it takes that request."""
    with contextlib.closing(make_env(config, seed=0)) as env:
        if not isinstance(env, GymEnv):
            return config
        if "rgb_array" not in (env.env.metadata.get("render_modes") or ["rgb_array"]):
            return config
    drawing = config.replace(env_args=config.env_args | {"render_mode": "rgb_array"})
    try:
        make_env(drawing, seed=0).close()
    except QfleetError:  # its factory has no such argument
        return config
    return drawing


def _frames(
    policy: Policy, envs: EnvBatch, config: Config, rng: np.random.Generator
) -> Iterator[Image.Image]:
    """One before each step, and one of how the episode ended."""
    result, panel = Scores(), None
    for (q,) in play(envs, policy.batch_q_values, config, rng, result):
        if not np.isfinite(q).all():
            raise QfleetError("The policy gives Q-values that are NaN or infinite.")
        picture = _picture(envs)
        panel = panel or Panel(_action_names(envs.envs[0]), picture)
        yield panel.frame(picture, q, result.steps, envs.scores[0])
    assert panel
    yield panel.frame(_picture(envs), q, result.steps, envs.scores[0])


def _picture(envs: EnvBatch) -> np.ndarray:
    try:
        picture = envs.envs[0].render()
    except NotImplementedError:
        picture = None
    except gymnasium.error.Error as error:  # such as a missing library
        raise QfleetError(f"The environment cannot draw: {error}") from error
    if picture is not None and picture.ndim == 3 and picture.shape[2] in (3, 4):
        return picture[..., :3].astype(np.uint8)
    if envs.spec.kind == "vector":
        raise QfleetError(
            "There is nothing to film: the observations are no images, and the environment draws "
            'no RGB picture. Let it, or its factory, take render_mode="rgb_array".'
        )
    return _observed(envs.observations[0], envs.spec)


def _observed(observation: np.ndarray, spec: Spec) -> np.ndarray:
    """Three channels show as colour. Of any others the last, a stack's newest, shows as grey."""
    if spec.channels_last:
        observation = np.moveaxis(observation, -1, -3)
    channels = observation.reshape(spec.input_shape)
    colour = len(channels) == 3 or (spec.channels_last and spec.shape[-1] == 3)
    shades = channels[[-3, -2, -1] if colour else [-1, -1, -1]] / spec.pixel_range
    return np.rint(255 * shades.clip(0, 1)).astype(np.uint8).transpose(1, 2, 0)


def _action_names(env: Env) -> list[str]:
    if isinstance(env, Atari):
        return [action.name for action in env.actions]
    return [f"action {env.spec.first_action + i}" for i in range(env.spec.actions)]


def _fps(env: Env, config: Config) -> float:
    if isinstance(env, GymEnv):
        return float(env.env.metadata.get("render_fps") or _DEFAULT_FPS)
    return _ATARI_FPS / config.frame_skip
