"""Runs as a report sees them."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from qfleet.metrics import METRICS
from qfleet.planning import presets, rules, stored_config
from qfleet.results.curves import curve
from qfleet.run import Run
from qfleet.status_view import count
from qfleet.sweep_folder import Sweep
from qfleet_actors.envs.catalog import find_game
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.settings.config import Config
from qfleet_core.settings.config_file import flattened

INFO_KINDS = {"train": "training", "eval": "evaluation"}
_ATARI = Spec("atari", (4, 84, 84), "uint8", 18)

Columns = dict[str, np.ndarray]  # NaN where a record has no number


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and math.isfinite(value)


@dataclass(frozen=True, eq=False)
class History:
    name: str
    path: Path
    sweep: Path | None
    env: str  # an Atari game by its ROM's name, however it was typed
    atari: bool
    settings: dict[str, Any]  # those in effect, with a dict's entries as `env_args.NAME`
    by_game: dict[str, Any]  # what its preset has for other games, where it made an exception
    versions: dict[str, str]
    status: dict[str, Any]
    columns: Columns  # not the records, which for a large sweep would take gigabytes
    info_columns: dict[str, Columns]  # by the kind of record

    @property
    def scored_by(self) -> str | None:
        return next(
            (k for k in ("eval_score", "train_score") if is_number(self.status.get(k))), None
        )

    @property
    def score(self) -> float:
        """Of its last evaluation, or else of its training."""
        return self.status[self.scored_by] if self.scored_by else math.nan

    @property
    def stale_score_step(self) -> int | None:
        """The step that its evaluation score is from, unless that is of its final weights."""
        older = self.scored_by == "eval_score" and not self.status["eval_is_final"]
        return self.status["eval_at_steps"] if older else None

    @property
    def symptoms(self) -> list[str]:
        return self.status.get("symptoms") or []

    def info(self, kind: str) -> dict[str, float]:
        last = self.status.get(f"{kind}_info") or {}
        return {name: value for name, value in last.items() if is_number(value)}

    def curve(self, x: str, y: str, most: int, info: str | None = None) -> np.ndarray:
        """`info` is the kind of record in whose `info` the name `y` is found."""
        column = (self.info_columns[info] if info else self.columns).get(y)
        return np.empty((0, 2)) if column is None else curve(self.columns[x], column, most)

    def rate(self, counter: str) -> float | None:
        """The mean of the rates that its status showed, over the time in which `counter` grew."""
        rates = self.columns[f"{counter}_per_second"]
        known = np.isfinite(rates)
        rates, times = rates[known], self.columns["wall_seconds"][known]
        grew = (np.diff(self.columns[counter][known], prepend=np.nan) != 0) & (rates != 0)
        spans = np.diff(times, prepend=times[:1])  # before the first record it is mostly start-up
        return fmean(rates[grew], spans[grew].clip(1e-9)) if grew.any() else None


def read_histories(folders: Sequence[Run]) -> tuple[list[History], list[str]]:
    """The runs in these run or sweep folders, and sentences on those that are left out.

    Each is named by as much of its path as tells it from the others.
    """
    named = {folder.path.resolve() for folder in folders}
    runs = dict.fromkeys(_expanded(folders))  # or a run would count as two seeds
    root = os.path.commonpath([path.parent for path in runs])
    histories, left_out = [], []
    for path in runs:
        name = str(path.relative_to(root))
        try:
            histories.append(_read(Run(path), name))
        except QfleetError as error:
            if path in named:
                raise
            left_out.append(f"{name} is left out. {error}")  # one must not cost a sweep its report
    if not histories:
        raise QfleetError(left_out[0])
    for sweep in sorted(path for path in named if Sweep(path).exists()):
        if waiting := sum(sweep / name not in runs for name in Sweep(sweep).listed("runs")):
            left_out.append(f"Not started: {count(waiting, 'run')} of the sweep {sweep.name}.")
    return histories, left_out


def _expanded(folders: Sequence[Run]) -> Iterator[Path]:
    if not folders:
        raise QfleetError("A report needs at least one run.")
    for folder in folders:
        paths = [folder.path]
        if Sweep(folder).exists():
            paths = sorted(about.parent for about in folder.path.glob("*/run.json"))
        if not paths:
            raise QfleetError(f"No run of the sweep {folder.path} has started yet.")
        yield from (path.resolve() for path in paths)


def _read(run: Run, name: str) -> History:
    about, stored = run.about(), run.settings()
    try:
        status = run.status()
    except QfleetError as error:  # it has only just begun, or the file is damaged
        status = {"state": "unknown", "reason": str(error)}
    env = str(stored.get("env"))
    game = find_game(env)
    records = run.metrics()
    return History(
        name,
        run.path,
        sweep.path if (sweep := Sweep.around(run.path)) else None,
        game.rom if game else env,
        bool(game),
        _in_effect(stored, bool(game)),
        _by_game(stored, game.rom) if game else {},
        about["versions"],
        status,
        {key: _column(records, key) for key in ("wall_seconds", *METRICS)},
        {kind: _info_columns(records, kind) for kind in INFO_KINDS},
    )


def _in_effect(stored: dict[str, Any], atari: bool) -> dict[str, Any]:
    """With the settings that are newer than the run, so that its age does not set it apart."""
    settings = stored_config.completed(stored)
    void = {"out", *rules.void_settings(Config.model_construct(**settings), atari)} - stored.keys()
    kept = flattened({key: value for key, value in settings.items() if key not in void})
    return {key: list(v) if isinstance(v, tuple) else v for key, v in kept.items()}


def _by_game(stored: dict[str, Any], game: str) -> dict[str, Any]:
    if stored.get("preset") not in presets.PRESETS:
        return {}
    own, usual = (presets.preset_for(stored["preset"], _ATARI, g) for g in (game, "any other"))
    usual = stored_config.completed(usual)
    return {key: usual[key] for key, value in own.items() if stored.get(key) == value != usual[key]}


def _info_columns(records: list[dict[str, Any]], kind: str) -> Columns:
    infos = [(record.get("kind") == kind and record.get("info")) or {} for record in records]
    return {name: _column(infos, name) for name in dict.fromkeys(n for i in infos for n in i)}


def _column(records: list[dict[str, Any]], key: str) -> np.ndarray:
    values = [record.get(key) for record in records]
    try:
        return np.array(values, float)
    except TypeError, ValueError:
        return np.array([value if is_number(value) else None for value in values], float)
