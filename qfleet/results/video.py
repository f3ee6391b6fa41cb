"""A video of one episode."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import numpy as np
from PIL import Image

from qfleet.policy import Policy, playing
from qfleet.results.destination import require_destination
from qfleet.results.encoder import SUFFIXES, encode
from qfleet.results.panel import Panel
from qfleet_actors.envs.atari import Atari
from qfleet_actors.envs.base import Env
from qfleet_actors.envs.batch import EnvBatch, InLine
from qfleet_actors.envs.catalog import find_game, make_gymnasium_env
from qfleet_actors.envs.gym import GymEnv
from qfleet_actors.envs.layout import as_picture
from qfleet_actors.evaluator import play
from qfleet_actors.scores import Scores
from qfleet_core.data.spec import Part
from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically
from qfleet_core.settings.config import Config

_ATARI_FPS = 60
_DEFAULT_FPS = 10


def write_video(policy: Policy, config: Config, path: Path) -> None:
    """Play under `config`'s seed, `eval_epsilon` and `eval_max_steps`, into an .mp4 or a .gif."""
    require_destination(path, *SUFFIXES)
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")  # or pygame complains of a missing display
    config = _drawing(config).replace(eval_episodes=1, env_processes=False)
    rng = np.random.default_rng(config.seed)
    with playing(config, policy.spec, range(1), rng) as envs:
        assert isinstance(envs.pool, InLine)
        (env,) = envs.pool.envs
        frames = _frames(policy, envs, env, config, rng)
        video = encode(frames, _fps(env, config), path.suffix.lower())
    write_atomically(path, video)


def _drawing(config: Config) -> Config:
    """The settings that ask the environment to draw, if it takes that request."""
    if find_game(config.env):
        return config
    with contextlib.closing(make_gymnasium_env(config, index=0)) as env:
        if "rgb_array" not in (env.metadata.get("render_modes") or ["rgb_array"]):
            return config
    drawing = config.replace(env_args=config.env_args | {"render_mode": "rgb_array"})
    try:
        make_gymnasium_env(drawing, index=0).close()
    except QfleetError:  # its factory has no such argument
        return config
    return drawing


def _frames(
    policy: Policy, envs: EnvBatch, env: Env, config: Config, rng: np.random.Generator
) -> Iterator[Image.Image]:
    """One before each step, and one of how the episode ended."""
    result, panel = Scores(), None
    for (q,) in play(envs, policy.batch_q_values, config, rng, result):
        if not np.isfinite(q if env.legal is None else q[env.legal]).all():
            raise QfleetError("The policy gives Q-values that are NaN or infinite.")
        picture = _picture(env, envs.observations[0])
        panel = panel or Panel(_action_names(env), picture)
        yield panel.frame(picture, q, result.steps, envs.episodes[0].score)
    assert panel
    yield panel.frame(_picture(env, envs.observations[0]), q, result.steps, envs.episodes[0].score)


def _picture(env: Env, observation: np.ndarray) -> np.ndarray:
    try:
        picture = env.render()
    except NotImplementedError:
        picture = None
    except gymnasium.error.Error as error:  # such as a missing library
        raise QfleetError(f"The environment cannot draw: {error}") from error
    if picture is not None and picture.ndim == 3 and picture.shape[2] in (3, 4):
        return picture[..., :3].astype(np.uint8)
    part = env.spec.parts[0]
    if env.spec.packed:
        observation = observation[..., env.spec.spans()[0]].view(part.dtype).reshape(part.shape)
    if not (shown := part if part.has_images else as_picture(part)):
        raise QfleetError(
            "There is nothing to film: the observations are no images, and the environment draws "
            'no RGB picture. Let it, or its factory, take render_mode="rgb_array".'
        )
    return _observed(observation, shown)


def _observed(observation: np.ndarray, spec: Part) -> np.ndarray:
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
    return [f"action {action}" for action in env.spec.action_table().tolist()]


def _fps(env: Env, config: Config) -> float:
    if isinstance(env, GymEnv):
        return float(env.env.metadata.get("render_fps") or _DEFAULT_FPS)
    return _ATARI_FPS / config.frame_skip
