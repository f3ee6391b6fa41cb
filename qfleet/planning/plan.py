"""Resolving settings into a plan. Nothing is started or written here."""

import functools
import inspect
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from qfleet.monitoring import trackers
from qfleet.planning import environment, footprint, presets, rules, sizing, stored_config
from qfleet.planning.hardware import Hardware
from qfleet_actors import eval_schedule
from qfleet_actors.envs import catalog
from qfleet_core.agent.parts import is_capturable
from qfleet_core.agent.torsos import TORSOS, torso_of
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError, did_you_mean
from qfleet_core.settings import imports
from qfleet_core.settings.config import CODE, Config

_BUILT_IN = {"network": tuple(TORSOS), "head": (), "target_rule": (), "loss": ("huber", "mse")}


@dataclass(frozen=True)
class Plan:
    config: Config  # complete, with the user's code loaded and the device chosen
    spec: Spec
    stored: dict[str, Any]  # for config.yaml: it repeats the run on any hardware
    actors: int  # to start with
    hardware: Hardware


def make_plan(
    asked: Config, hardware: Hardware, inherited: Collection[str] = (), spec: Spec | None = None
) -> Plan:
    """`inherited` settings came from a file: it is no error if a later option makes them void.

    A `spec` is that of a run that is resumed.
    """
    trackers.require_installed(asked.trackers)
    game = catalog.find_game(asked.env)
    given = asked.given() | _protocol_of(game, asked)
    code = load_code(asked)
    if asked.preset and asked.preset not in presets.PRESETS:
        known = ", ".join(presets.PRESETS)
        raise QfleetError(f"preset is one of {known}, not {asked.preset!r}.")
    trial = environment.try_out(Config(**given | code), spec)
    spec = trial.spec

    values = {"eval_max_steps": trial.time_limit} if trial.time_limit else {}
    device = _device_for(asked, hardware)
    preset = asked.preset or presets.recipe_for(asked, spec, device)
    placement = environment.settings_for(trial, asked)
    if asked.preset and "envs_per_actor" in presets.PRESETS[asked.preset]:
        placement.pop("envs_per_actor", None)  # a named preset learns alike everywhere
    threshold = None if placement.get("one_env") else trial.reward_threshold
    values |= _beneath(asked, preset, spec, game.rom if game else None, threshold)
    config = Config(**values | placement | given)
    if "shards" not in given:
        config = config.replace(shards=sizing.shards(config, spec, device, hardware))
    if config.seed is None:
        config = config.replace(seed=secrets.randbelow(2**31))
    rules.check(config, [key for key in asked.given() if key not in inherited], bool(game))
    stored = stored_config.describe(config, bool(game))

    config = rules.without_void(config, bool(game)).replace(**code)
    _check_parts(config, spec)
    config = config.replace(device=device)
    actors = sizing.first_actors(config, spec, hardware)
    if hardware.memory:
        footprint.check_memory(config, spec, hardware.memory)
    return Plan(config, spec, stored, actors, hardware)


def load_code(config: Config, keys: Collection[str] = CODE) -> dict[str, Any]:
    """The settings that name code, as callables."""
    code = {}
    if "env" in keys and isinstance(config.env, str) and not catalog.find_game(config.env):
        code["env"] = catalog.find_factory(config.env)
    for key in _BUILT_IN.keys() & keys:
        name, names = getattr(config, key), _BUILT_IN[key]
        if isinstance(name, str) and ":" in name:
            code[key] = imports.load(name)
        elif isinstance(name, str) and name not in names:
            choices = ", ".join([*names, "module:name or file.py:name"])
            raise QfleetError(
                f"{key} is one of {choices}, not {name!r}.{did_you_mean(name, names)}"
            )
    for key in {"network", "loss"} & set(keys):
        part, arguments = code.get(key, getattr(config, key)), getattr(config, f"{key}_args")
        if arguments and callable(part):
            code[key] = _bound(key, part, arguments)
    return code


def _bound(key: str, part: Callable[..., Any], arguments: dict[str, Any]) -> Callable[..., Any]:
    try:
        if key == "network" and hasattr(part, "state_dict") and not isinstance(part, type):
            raise TypeError("it is a module that has been built already")
        inspect.signature(part).bind_partial(**arguments)
    except TypeError as error:
        raise QfleetError(f"{key}_args do not fit the {key}: {error}.") from error
    bound: Any = functools.partial(part, **arguments)
    bound.capturable = is_capturable(part)
    return bound


def _protocol_of(game: catalog.Game | None, asked: Config) -> dict[str, str]:
    if not game or not game.protocol:
        return {}
    if asked.given().get("protocol", game.protocol) != game.protocol:
        raise QfleetError(
            f"{asked.env} has the {game.protocol} protocol. For another, name it {game.rom}."
        )
    return {"protocol": game.protocol}


def _beneath(
    asked: Config, name: str, spec: Spec, game: str | None, threshold: float | None
) -> dict[str, Any]:
    """The values for everything that the user left open."""
    values: presets.Settings = presets.preset_for(name, spec, game) | {"preset": name}
    values = presets.fit_head(values, asked, bool(game))
    if not asked.preset or asked.from_run:
        values = presets.fit_to_budget(values, asked.steps)
        if threshold is not None and asked.eval_share and asked.eval_episodes >= 10:
            values["until_score"] = threshold
    given = asked.given()
    if given.keys() & set(rules.BUDGET):
        values = {key: value for key, value in values.items() if key not in rules.BUDGET}
    if given.get("until_score", values.get("until_score")) is not None:
        epsilon = (values | given).get("epsilon_final", 1)
        values["eval_share"] = eval_schedule.share_until_a_score(bool(game), epsilon)
    if "gamma" in given:
        values["gamma_start"] = None
    if "capacity" in given:
        values["warmup"] = min(values["warmup"], asked.capacity)
    elif "warmup" in given:
        values["capacity"] = max(values["capacity"], asked.warmup)
    if rules.is_own(asked.network):
        values["hidden"] = ()
    return values


def _check_parts(config: Config, spec: Spec) -> None:
    if config.shift_share and not spec.has_images:
        raise QfleetError(f"shift_share needs images, not {spec.shape}.")
    if torso_of(config).needs_images and not spec.has_images:
        raise QfleetError(f"The {config.network} network needs images, not {spec.shape}.")
    if not any(map(callable, (config.network, config.head, config.target_rule))):
        return  # ours need no trial, which would import torch
    import torch

    from qfleet_core.agent.network import QNetwork
    from qfleet_core.agent.target_rules import make_target_rule

    make_target_rule(config, torch.ones(()))
    try:
        with torch.random.fork_rng(devices=[]):
            QNetwork(config, spec)
    except (RuntimeError, TypeError) as error:
        shape = ", ".join(map(str, ("batch", *spec.parts[0].input_shape)))
        raise QfleetError(f"The network fails on floats of shape [{shape}]: {error}") from error


def _device_for(config: Config, hardware: Hardware) -> str:
    if config.device != "cuda":
        return "cuda" if hardware.gpu and config.device == "auto" else "cpu"
    if hardware.gpu_problem or not (hardware.gpu or hardware.autoscaling):
        missing = "the cluster has 0 GPUs" if hardware.cluster else "torch finds no GPU here"
        raise QfleetError(f"device is cuda, but {hardware.gpu_problem or missing}.")
    return "cuda"
