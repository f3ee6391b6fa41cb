"""Runs as a report sees them, and which of them repeat one experiment."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from qfleet.planning import rules
from qfleet.run import Run
from qfleet_actors.envs.catalog import find_game
from qfleet_core.errors import QfleetError

_INCIDENTAL = ("env", "seed", *rules.BUDGET, *rules.PLACEMENT)
_KEYS_IN_A_LABEL = 3


@dataclass(frozen=True)
class History:
    name: str
    env: str  # an Atari game by its ROM's name, however it was typed
    atari: bool
    settings: dict[str, Any]
    versions: dict[str, str]
    status: dict[str, Any]
    records: list[dict[str, Any]]

    @property
    def method(self) -> dict[str, Any]:
        """The settings that decide how it learns."""
        return {key: value for key, value in self.settings.items() if key not in _INCIDENTAL}


@dataclass(frozen=True)
class Group:
    label: str
    runs: list[History]


def read_histories(runs: Sequence[Run]) -> list[History]:
    """Each is named by as much of its path as tells it from the others."""
    unique = {run.path.resolve(): run for run in runs}  # or a run would count as two seeds
    root = os.path.commonpath([path.parent for path in unique])
    return [_read(run, str(path.relative_to(root))) for path, run in unique.items()]


def _read(run: Run, name: str) -> History:
    about, settings = run.about(), run.settings()
    try:
        status = run.status()
    except QfleetError as error:  # it has only just begun, or the file is damaged
        status = {"state": "unknown", "reason": str(error)}
    env = str(settings.get("env"))
    game = find_game(env)
    records = [record for record in run.metrics() if isinstance(record, dict)]
    env = game.rom if game else env
    return History(name, env, bool(game), settings, about["versions"], status, records)


def group_by_method(runs: Sequence[History]) -> list[Group]:
    methods: list[dict[str, Any]] = []
    for run in runs:
        if run.method not in methods:
            methods.append(run.method)
    return [
        Group(label, [run for run in runs if run.method == method])
        for method, label in zip(methods, _labels(methods), strict=True)
    ]


def differing(settings: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for each in settings for key in each)
    return [key for key in keys if any(each.get(key) != settings[0].get(key) for each in settings)]


def _labels(methods: list[dict[str, Any]]) -> list[str]:
    def named_by(keys: list[str]) -> list[str]:
        return [", ".join(f"{key}={m[key]}" for key in keys if key in m) for m in methods]

    keys = differing(methods) or ["preset"]
    if len(keys) <= _KEYS_IN_A_LABEL:
        return named_by(keys)
    needed: list[str] = []  # two presets differ in dozens of settings
    for key in keys:
        if len(set(named_by([*needed, key]))) > len(set(named_by(needed))):
            needed.append(key)
    return [f"{label}, …" for label in named_by(needed)]
