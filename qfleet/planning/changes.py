"""What may change when a run goes on from stored weights, and what they bring along."""

import math
from typing import Any

from qfleet.planning import rules, stored_config
from qfleet_core.errors import QfleetError
from qfleet_core.settings import imports
from qfleet_core.settings.config import Config

Settings = dict[str, Any]

_IN_THE_WEIGHTS = (
    *("network", "network_args", "hidden", "activation", "layer_norm", "dueling", "noise"),
    *("distribution", "head", "atoms", "v_min", "v_max"),
    *("impala_width", "spectral_norm", "dueling_streams"),
    *("normalize", "scale_rewards", "frame_stack", "action_mask"),
)
_IN_THE_REPLAY = (
    *("gamma", "clip_rewards", "frame_skip", "protocol"),
    *("life_loss_terminal", "life_loss_penalty"),
)
_FIXED = {
    **dict.fromkeys(_IN_THE_WEIGHTS, "the stored weights depend on it"),
    **dict.fromkeys(_IN_THE_REPLAY, "the stored replay depends on it"),
    "optimizer": "the checkpoint holds that optimiser's state",
    **dict.fromkeys(("preset", "from_run", "init_std", "out"), "it only says how a run starts"),
}
_NOT_HANDED_ON = (
    *("env", "env_args", "seed", "out", "from_run", "envs_per_actor", "eval_max_steps"),
    *rules.BUDGET,
    *rules.PLACEMENT,
)
_RATIO = ("samples_per_insert", "batch_size", "warmup")


def require_resumable(stored: Settings, asked: Settings) -> None:
    for key, old, new in _differences(stored, asked):
        switched = key in ("target", "replay", "anchor") and bool({"off", 0} & {old, new})
        if reason := "what is stored depends on it" if switched else _FIXED.get(key):
            fresh = "" if key in _IN_THE_WEIGHTS else " A new run can start from it with --from."
            raise QfleetError(f"{key} cannot change from {old} to {new} in a run: {reason}.{fresh}")


def moves_the_ratio(stored: Settings, asked: Settings) -> bool:
    return any(key in _RATIO for key, _, _ in _differences(stored, asked))


def unchanged(handed: Settings, asked: Settings) -> set[str]:
    both = {key: asked[key] for key in asked.keys() & handed.keys()}
    return handed.keys() - {key for key, _, _ in _differences(handed, both)}


def events(before: Settings, after: Settings) -> list[str]:
    """Of the changes that bear on what is learned or measured."""
    quiet = {*rules.BUDGET, *rules.PLACEMENT} - {"eval_share", "eval_every"}
    return [
        f"{key} changes from {before[key]} to {new}."
        for key, new in after.items()
        if key not in quiet and _typed({key: before[key]}) != _typed({key: new})
    ]


def for_fine_tuning(source: Settings, updates: int, asked: Settings) -> Settings:
    """The settings that a new run takes from the one whose weights it starts from."""
    source = stored_config.completed(source)
    for key, old, new in _differences(source, asked):
        if key in _IN_THE_WEIGHTS:
            raise QfleetError(f"{key} cannot be {new}: the weights to start from have {old}.")
    if asked.get("preset", source["preset"]) != source["preset"]:
        handed = {key: source[key] for key in _IN_THE_WEIGHTS}
        return handed | {"epsilon_start": asked.get("epsilon_final", source["epsilon_final"])}
    handed = {key: value for key, value in source.items() if key not in _NOT_HANDED_ON}
    handed["lr"] /= math.sqrt(1 + updates / (source["lr_decay_updates"] or math.inf))
    if not source["from_run"]:  # or else they are gentle already
        handed |= _gentler(handed, source, _typed(asked))
    epsilon = asked.get("epsilon_final", handed["epsilon_final"])
    return handed | {"epsilon_start": epsilon, "ramp_updates": None, "gamma_start": None}


def _gentler(handed: Settings, source: Settings, asked: Settings) -> Settings:
    room = min((handed | asked)["capacity"], (asked.get("steps") or 10**12) // 5)
    changes = {"warmup": min(2 * handed["warmup"], room)}
    # The anchor's weight suits a loss that is in units of the rewards.
    if not handed["scale_rewards"] or rules.is_own((handed | asked)["loss"]):
        return changes | {"lr": min(handed["lr"], source["lr"] / 10)}
    changes["epsilon_final"] = max(handed["epsilon_final"], 0.05)
    changes["target_every"] = min(handed["target_every"], 10)
    if _same_task(source, asked):
        return changes | {"anchor": 3.0}
    # On another task an anchor would hold on to what no longer works.
    return changes | {"lr": handed["lr"] / 2, "advantage_learning": 0.9}


def _same_task(source: Settings, asked: Settings) -> bool:
    """By the environment's name, wherever its file is. One with no name may be the same."""
    path = imports.path_of(asked["env"])
    if path is None or stored_config.is_lost(source["env"]):
        return True
    same_name = path.rpartition(":")[2] == source["env"].rpartition(":")[2]
    return same_name and asked.get("env_args", {}) == source["env_args"]


def _differences(stored: Settings, asked: Settings) -> list[tuple[str, Any, Any]]:
    """A user's own code does not count: it may have moved, or have had no path to store."""
    keys = [
        key
        for key in asked
        if not (stored_config.is_lost(stored.get(key)) or _both_own(stored.get(key), asked[key]))
    ]
    new = _typed({key: asked[key] for key in keys})
    old = _typed({key: stored[key] for key in keys})
    return [(key, old[key], new[key]) for key in keys if old[key] != new[key]]


def _both_own(old: object, new: object) -> bool:
    return not isinstance(new, dict) and rules.is_own(old) and rules.is_own(new)


def _typed(settings: Settings) -> Settings:
    """As a Config holds them, so that `1e-3` is 0.001 and a list is a tuple."""
    kept = {key: value for key, value in settings.items() if not stored_config.is_lost(value)}
    return {key: value for key, value in Config(**{"env": ""} | kept) if key in kept}
