"""A sweep's folder, and its status, which is worked out from those of its runs."""

import contextlib
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from qfleet.folder import Folder
from qfleet.run import LIVE, Run
from qfleet_core.errors import QfleetError

STATES = ("finished", "running", "waiting", "stopped", "failed")
_COUNTERS = {"steps": "steps", "episodes": "episodes", "time": "wall_seconds"}


class Sweep(Folder):
    KIND = "sweep"

    def exists(self) -> bool:
        return (self.path / "sweep.json").is_file()

    @staticmethod
    def around(run: Path) -> Sweep | None:
        sweep = Sweep(run.resolve().parent)
        return sweep if sweep.exists() else None

    def listed(self, key: str) -> list[str]:
        """Its `runs`, or the keys that `vary`. None if the manifest is damaged."""
        with contextlib.suppress(QfleetError):  # the runs speak for themselves
            return list(self.about().get(key, ()))
        return []

    def row(self, name: str, entry: dict[str, Any]) -> dict[str, Any]:
        """How one run of the manifest is doing."""
        status = {"state": "waiting", "reason": None, "steps": 0, "wall_seconds": 0.0}
        with contextlib.suppress(QfleetError):  # it has not started
            status = Run(self.path / name).status()
        state, reason = "running" if status["state"] in LIVE else status["state"], status["reason"]
        unscored = entry.get("evaluated") and status.get("updates") and not status["eval_is_final"]
        if state == "finished" and unscored:
            state, reason = "stopped", "Its final evaluation was cut short."
        if state not in ("finished", "running") and entry.get("failure"):
            state, reason = "failed", entry["failure"]
        elif state == "failed":  # it was killed with the sweep, or is about to be tried again
            state = "stopped"
        budget = entry.get("budget", {})
        spent = [
            status.get(_COUNTERS[key], 0) / budget[key] for key in _COUNTERS if budget.get(key)
        ]
        score = status.get("eval_score" if entry.get("evaluated") else "train_score")
        return {
            "name": name,
            **{key: entry[key] for key in ("target", "values", "seed")},
            "state": state,
            "reason": reason,
            "progress": 1.0 if state == "finished" else min(1.0, max(spent, default=0.0)),
            "score": score,
            **{key: status[key] for key in ("steps", "wall_seconds")},
        }

    def status(self, finished: dict[str, dict[str, Any]] | None = None) -> dict[str, Any]:
        """Pass the same dict each time, and finished runs are read only once."""
        finished = {} if finished is None else finished
        live, about = self.is_live(), self.about()
        rows = [
            finished.get(name) or self.row(name, entry) for name, entry in about["runs"].items()
        ]
        finished |= {row["name"]: row for row in rows if row["state"] == "finished"}
        counts = {state: sum(row["state"] == state for row in rows) for state in STATES}
        ended = "failed" if counts["failed"] else "stopped"
        ended = "finished" if counts["finished"] == len(rows) else ended
        return {
            "state": "running" if live else ended,
            "counts": counts,
            "seconds_left": _seconds_left(rows, about["packing"]["at_once"]) if live else None,
            "best": _best(rows),
            "runs": rows,
        }


def _seconds_left(rows: list[dict[str, Any]], at_once: int) -> float | None:
    rows = [row for row in rows if row["state"] != "failed"]
    if not (done := sum(row["progress"] for row in rows)):
        return None
    each = sum(row["wall_seconds"] for row in rows) / done
    left = [1 - row["progress"] for row in rows]
    return each * max(sum(left) / at_once, max(left))


def _best(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """For each target, the values with the best mean over seeds. Targets do not compare."""
    scored = defaultdict(list)
    for row in rows:
        if row["score"] is not None and row["state"] != "failed":
            scored[row["target"]].append(row)
    best = []
    for target, runs in scored.items():
        groups = defaultdict(list)
        for row in [row for row in runs if row["state"] == "finished"] or runs:
            groups[repr(sorted(row["values"].items()))].append(row)
        score, group = max(
            ((fmean(row["score"] for row in group), group) for group in groups.values()),
            key=lambda pair: pair[0],
        )
        best.append(
            {"target": target, "values": group[0]["values"], "score": score, "runs": len(group)}
        )
    return best
