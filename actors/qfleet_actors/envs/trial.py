"""A few steps of an environment before training, to learn how to read it and how to run it."""

import contextlib
import dataclasses
import functools
import gc
import resource
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium
import numpy as np

from qfleet_actors.envs import actions, gym, wrappers
from qfleet_actors.envs.base import random_action
from qfleet_actors.envs.catalog import find_game, make_atari, make_gymnasium_env
from qfleet_actors.envs.gym import GymEnv
from qfleet_actors.envs.layout import Pictures, lay_out, needs_float64
from qfleet_actors.envs.processes import EnvFailed, EnvProcesses
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.roles import seeded_globals
from qfleet_core.settings.config import Config

_STEPS = 12
_SECONDS = 0.25  # of steps, after which two will do
_TWIN_SECONDS = 10.0  # beyond what the first instance took, for a second one to start
_SLOWEST_START_SECONDS = 600.0


@dataclass(frozen=True)
class Trial:
    spec: Spec
    time_limit: int | None = None  # in steps
    reward_threshold: float | None = None
    wait: float = 0.0  # seconds of each step in which it waits for something else
    needs_processes: bool = False
    one_env: bool = False  # a second one fails, or disturbs the first, even in another process


@dataclass
class _Play:
    frames: list[bytes] = field(default_factory=list)
    numbers: list[np.ndarray] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)
    mask_in_info: bool = False


def try_out(config: Config, pictures: Pictures, with_twin: bool) -> Trial:
    """`with_twin` also finds out where a second instance can run."""
    if game := find_game(config.env):
        atari = make_atari(game, config, seed=0)
        return Trial(atari.spec, atari.time_limit)
    with seeded_globals(0):
        found = _try_gymnasium(config, pictures, with_twin)
    gc.collect()  # an environment with no `close` lets go of its port or its lock only now
    if found.one_env and not _works_elsewhere(config, found.spec, _SLOWEST_START_SECONDS):
        return dataclasses.replace(found, needs_processes=False, one_env=False)  # not even alone
    return found


def require_unchanged(config: Config, spec: Spec) -> int | None:
    """Stored weights keep their Spec, so the environment must fit it. Returns its time limit."""
    try:
        if game := find_game(config.env):
            atari = make_atari(game, config, seed=0)
            if (now := atari.spec) != spec:
                raise QfleetError(f"It has {now.actions} actions and frames of {now.shape}.")
            return atari.time_limit
        with contextlib.closing(make_gymnasium_env(config, index=0)) as env:
            found = actions.describe_actions(env.action_space)
            if any(getattr(spec, key) != value for key, value in found.items()):
                raise QfleetError(f"Its actions are {env.action_space}.")
            GymEnv(env, spec, seed=0).reset()
            return _time_limit(env)
    except QfleetError as error:
        raise QfleetError(
            f"The environment has changed, and the network does not fit. {error}"
        ) from error


def _try_gymnasium(config: Config, pictures: Pictures, with_twin: bool) -> Trial:
    started = time.monotonic()
    with contextlib.closing(make_gymnasium_env(config, index=0)) as env:
        wrappers.refuse_normalisers(env)
        fields = actions.describe_actions(env.action_space)
        observation, info = gym.reset(env, seed=0)
        start_seconds = time.monotonic() - started
        places = actions.PLACES if config.action_mask else ()
        masks = (p for p in places if actions.given_mask(p, env, observation, info) is not None)
        fields |= {"mask": next(masks, None), "stack": config.frame_stack or 1}
        layout = functools.partial(lay_out, env.observation_space, observation, pictures, **fields)
        spec = layout(precise=False)
        precise = layout(precise=True) if spec.observation_bytes < 2**20 else spec
        play = _play(env, precise)
        if play.mask_in_info and config.action_mask and not spec.mask:
            raise QfleetError(
                f"step gives {actions.PLACES['info']}, but reset does not. Give it there too, "
                "or set action_mask=false."
            )
        if play.numbers and needs_float64(np.array(play.numbers)):
            spec = precise
        wait = statistics.median(play.waits)
        found = functools.partial(
            Trial, spec, _time_limit(env), wrappers.reward_threshold(env), wait
        )
        if not with_twin:
            return found()
        disturbs = functools.partial(_disturbs, env, precise, play)
        if not wait and _twin_works_here(config, env, precise, disturbs):
            return found()
        seconds = _TWIN_SECONDS + 3 * start_seconds
        works = _works_elsewhere(config, spec, seconds, disturbs)
        return found(needs_processes=True, one_env=not works)


def _play(
    env: gymnasium.Env, spec: Spec, steps: int | None = None, between: Callable[[], Any] = bool
) -> _Play:
    """The same random steps at each call. `between` is called before each."""
    ours, play, rng = GymEnv(env, spec, seed=0), _Play(), np.random.default_rng(0)
    with seeded_globals(0):
        ours.reset()
        deadline = time.monotonic() + _SECONDS
        while len(play.frames) < (steps or _STEPS):
            with seeded_globals(len(play.frames)):
                between()
            action = random_action(ours, rng)
            clock, cpu, blocked = time.monotonic(), time.thread_time(), _times_blocked()
            outcome = ours.step(action)
            idle = time.monotonic() - clock - (time.thread_time() - cpu)
            # On a busy machine a thread is also idle while it waits for a core.
            play.waits.append(max(0.0, idle) if _times_blocked() > blocked else 0.0)
            play.mask_in_info |= actions.mask_in(ours.info) is not None
            play.frames.append(outcome.frame.tobytes())
            for part in (part for part in spec.parts if part.dtype == "float64"):
                play.numbers.append(ours.reader.read(part, ours.observation).ravel())
            if outcome.over:
                ours.reset()
            if not steps and len(play.frames) > 1 and time.monotonic() > deadline:
                break
    return play


def _time_limit(env: gymnasium.Env) -> int | None:
    return env.spec.max_episode_steps if env.spec else None


def _times_blocked() -> int:
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nvcsw


Disturbs = Callable[[Callable[[], Any]], bool]


def _disturbs(env: gymnasium.Env, spec: Spec, alone: _Play, twin_moves: Callable[[], Any]) -> bool:
    """Whether an environment that repeats from its seed plays otherwise beside a second one."""
    steps = len(alone.frames)
    changed = _play(env, spec, steps, twin_moves).frames != alone.frames
    return changed and _play(env, spec, steps).frames == alone.frames


def _twin_works_here(config: Config, env: gymnasium.Env, spec: Spec, disturbs: Disturbs) -> bool:
    try:
        other = make_gymnasium_env(config, index=1)
        if other.unwrapped is env.unwrapped:
            return False
        with contextlib.closing(GymEnv(other, spec, seed=1)) as twin:
            return not disturbs(twin.reset)
    except Exception:  # whatever a simulator raises when it is taken
        return False


def _works_elsewhere(
    config: Config, spec: Spec, seconds: float, disturbs: Disturbs | None = None
) -> bool:
    """Whether an instance starts in a process of its own, beside the first or else alone."""

    def reset() -> None:
        other.ask(0, None)
        if not other.answers_within(seconds):
            raise EnvFailed("It waits for the first one to end.")
        list(other.results(everyone=True))

    try:
        with contextlib.closing(EnvProcesses(config, spec, {int(bool(disturbs)): 1})) as other:
            reset()
            return not (disturbs and disturbs(functools.cache(reset)))  # a reset may be slow
    except EnvFailed, OSError, QfleetError:  # the last, if its code cannot be sent there
        return False
