"""From what a user typed to an environment."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium
from ale_py import roms
from gymnasium.envs.registration import EnvSpec, load_env_creator

from qfleet_actors.envs.base import Env
from qfleet_actors.envs.gridworld import Gridworld
from qfleet_actors.envs.gym import GymEnv
from qfleet_core.errors import QfleetError, did_you_mean
from qfleet_core.settings import imports
from qfleet_core.settings.config import Code, Config

_ALE_ID = re.compile(
    r"(?:ale_py:)?(?:ALE/)?(.+?)(?:NoFrameskip|Deterministic)?(?:-v([045]))?", re.I
)
_GYMNASIUM_ID = re.compile(r".+-v\d+")


class Game(NamedTuple):
    rom: str
    protocol: str | None  # a full id fixes it


def find_game(name: Code) -> Game | None:
    match = _ALE_ID.fullmatch(name) if isinstance(name, str) else None
    if not match:
        return None
    # `Pong-v5` is no registered id, but anything else of that form that is registered wins.
    registered = gymnasium.registry.get(match[0])
    if registered and "ale_py" not in str(registered.entry_point):
        return None
    rom = {_letters(rom): rom for rom in roms.get_all_rom_ids()}.get(_letters(match[1]))
    protocol = {"0": "sticky", "4": "classic", "5": "sticky"}.get(match[2])
    return Game(rom, protocol) if rom else None


def _letters(name: str) -> str:
    return re.sub(r"[-_ .*']", "", name.lower())


def find_factory(name: str) -> Callable[..., Any]:
    """A callable that makes this environment, here or in a process that has not registered it."""
    if name == "gridworld":
        return Gridworld
    if ":" in name:
        where, _, tail = name.rpartition(":")
        if not _GYMNASIUM_ID.fullmatch(tail):
            return imports.load(name)
        imports.import_source(where)  # Gymnasium's `module:Id-v0`: importing registers it
        name = tail
    if name.endswith(".py"):
        raise QfleetError(f"Name the function or class that makes the environment: {name}:NAME.")
    if name not in gymnasium.registry:
        ids = [
            key for key, spec in gymnasium.registry.items() if "ale_py" not in str(spec.entry_point)
        ]
        known = [*roms.get_all_rom_ids(), *ids, "gridworld"]
        raise QfleetError(f"Unknown game or environment {name!r}.{did_you_mean(name, known)}")
    spec = gymnasium.registry[name]
    if isinstance(spec.entry_point, str):
        try:
            creator: Any = load_env_creator(spec.entry_point)
        except (ImportError, gymnasium.error.Error) as error:
            raise QfleetError(f"Cannot load {name}: {error}") from error
        spec = dataclasses.replace(spec, entry_point=creator)
    return functools.partial(_make_registered, spec)


def _make_registered(spec: EnvSpec, **arguments: Any) -> gymnasium.Env:
    return gymnasium.make(spec, disable_env_checker=True, **arguments)


def make_env(config: Config, seed: int) -> Env:
    if game := find_game(config.env):
        from qfleet_actors.envs.atari import Atari  # Numba is slow to import

        return Atari(game.rom, config, seed)
    factory = find_factory(config.env) if isinstance(config.env, str) else config.env
    try:
        env = factory(**config.env_args)
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise QfleetError(f"env_args do not fit the environment: {error}") from error
    if not isinstance(env, gymnasium.Env):
        raise QfleetError(f"The factory must give a gymnasium.Env, not {type(env).__name__}.")
    return GymEnv(env, seed)
