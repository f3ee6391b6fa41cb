"""From what a user typed to an environment."""

import dataclasses
import functools
import importlib.util
import inspect
import re
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import gymnasium
from ale_py import roms
from gymnasium.envs.registration import EnvSpec, load_env_creator

from qfleet_actors.envs.base import Env
from qfleet_actors.envs.gridworld import Gridworld
from qfleet_actors.envs.gym import GymEnv, old_api
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError, did_you_mean
from qfleet_core.settings import imports
from qfleet_core.settings.config import Code, Config

if TYPE_CHECKING:
    from qfleet_actors.envs.atari import Atari

_INDEX = "env_index"
_CONFIG_NAMES = ("env_config", "config", "cfg")  # RLlib's environments take one dict
_ALE_ID = re.compile(
    r"(?:ale_py:)?(?:ALE/)?(.+?)(-ram)?(?:NoFrameskip|Deterministic)?(?:-v([045]))?", re.I
)
_GYMNASIUM_ID = re.compile(r".+-v\d+")


class Game(NamedTuple):
    rom: str
    protocol: str | None  # a full id fixes it
    ram: bool = False


def find_game(name: Code) -> Game | None:
    match = _ALE_ID.fullmatch(name) if isinstance(name, str) else None
    if not match:
        return None
    # `Pong-v5` is no registered id, but anything else of that form that is registered wins.
    registered = gymnasium.registry.get(match[0])
    if registered and "ale_py" not in str(registered.entry_point):
        return None
    rom = {_letters(rom): rom for rom in roms.get_all_rom_ids()}.get(_letters(match[1]))
    protocol = {"0": "sticky", "4": "classic", "5": "sticky"}.get(match[3])
    return Game(rom, protocol, bool(match[2])) if rom else None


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
        hint = did_you_mean(name, known) + _registration_hint(name)
        raise QfleetError(f"Unknown game or environment {name!r}.{hint}")
    spec = gymnasium.registry[name]
    if isinstance(spec.entry_point, str):
        try:
            creator: Any = load_env_creator(spec.entry_point)
        except (ImportError, gymnasium.error.Error) as error:
            raise QfleetError(f"Cannot load {name}: {error}") from error
        spec = dataclasses.replace(spec, entry_point=creator)
    return functools.partial(_make_registered, spec)


def _registration_hint(name: str) -> str:
    if not _GYMNASIUM_ID.fullmatch(name):
        return ""
    guess = re.split(r"\W", name)[0].lower()
    package = guess if guess and importlib.util.find_spec(guess) else "package"
    return f" If a package registers it, name that too, as package:Id. Try {package}:{name}."


def _make_registered(spec: EnvSpec, /, **arguments: Any) -> gymnasium.Env:
    limit = arguments.get("max_episode_steps")
    if limit is not None and (type(limit) is not int or not (limit > 0 or limit == -1)):
        raise QfleetError(f"env_args.max_episode_steps must be a count of steps, not {limit!r}.")
    return gymnasium.make(spec, disable_env_checker=True, **arguments)


def make_env(config: Config, spec: Spec, seed: int, index: int = 0) -> Env:
    """`index` is its number among the environments that the run has at one time."""
    if game := find_game(config.env):
        return make_atari(game, config, seed)
    return GymEnv(make_gymnasium_env(config, index), spec, seed)


def make_atari(game: Game, config: Config, seed: int) -> Atari:
    from qfleet_actors.envs.atari import Atari  # Numba is slow to import

    if game.ram:
        config = config.replace(env_args=config.env_args | {"obs_type": "ram"})
    return Atari(game.rom, config, seed)


def make_gymnasium_env(config: Config, index: int) -> gymnasium.Env:
    factory = find_factory(config.env) if isinstance(config.env, str) else config.env
    try:
        env = factory(**_arguments(factory, config.env_args, index))
    except TypeError as error:
        if "argument" not in str(error):
            raise
        raise QfleetError(
            f"env_args do not fit the environment: {error}. To pass one dict, nest it under the "
            "parameter's name."
        ) from error
    if isinstance(env, gymnasium.Env):
        return env
    if any(kind.__module__.startswith("gym.") for kind in type(env).__mro__):
        raise old_api("The environment comes from the package gym")
    raise QfleetError(f"The factory must give a gymnasium.Env, not {type(env).__name__}.")


def takes_index(env: Code) -> bool:
    """For an environment whose code has been loaded."""
    return callable(env) and _INDEX in _parameters(env)


def _parameters(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    if isinstance(factory, functools.partial) and factory.func is _make_registered:
        factory = factory.args[0].entry_point
    return inspect.signature(factory).parameters


def _arguments(factory: Callable[..., Any], given: dict[str, Any], index: int) -> dict[str, Any]:
    """`env_args`, with the index if the factory asks for it, and as one dict if it takes that."""
    parameters = _parameters(factory)
    names = [name for name in parameters if name != _INDEX]
    ours: dict[str, Any] = {_INDEX: index} if _INDEX in parameters else {}
    if getattr(factory, "func", None) is _make_registered:
        ours |= {key: given[key] for key in given.keys() & {"max_episode_steps"}}
    if len(names) == 1 and names[0] in _CONFIG_NAMES and names[0] not in given:
        rest = {key: value for key, value in given.items() if key not in ours}
        parameter = parameters[names[0]]
        wanted = parameter.kind != parameter.VAR_KEYWORD
        if wanted and (rest or parameter.default is parameter.empty):
            return ours | {names[0]: rest}
    return given | ours
