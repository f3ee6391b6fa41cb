"""Runs as a report sees them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from qfleet.results.curves import is_number
from qfleet.run import Run
from qfleet_actors.envs.catalog import find_game
from qfleet_core.errors import QfleetError


@dataclass(frozen=True)
class History:
    name: str
    path: Path
    env: str  # an Atari game by its ROM's name, however it was typed
    atari: bool
    settings: dict[str, Any]
    versions: dict[str, str]
    status: dict[str, Any]
    records: list[dict[str, Any]]

    @property
    def stale_score_step(self) -> int | None:
        """The step that its evaluation score is from, unless that is of its final weights."""
        status = self.status
        older = is_number(status.get("eval_score")) and not status["eval_is_final"]
        return status["eval_at_steps"] if older else None

    def rate(self, counter: str) -> float | None:
        """The mean of the rates that its status showed, over the time in which `counter` grew."""
        key = f"{counter}_per_second"
        rates, spans, before = [], [], None
        for record in self.records:
            if not is_number(record.get(key)):
                continue
            if record[key] and (before is None or record.get(counter) != before.get(counter)):
                rates.append(record[key])
                # The time before the first record is mostly start-up.
                spans.append(record["wall_seconds"] - (before or record)["wall_seconds"])
            before = record
        return fmean(rates, [max(span, 1e-9) for span in spans]) if rates else None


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
    env = game.rom if game else env
    return History(
        name, run.path, env, bool(game), settings, about["versions"], status, run.metrics()
    )
