"""A run's status as Ray metrics, which Prometheus sees as `ray_qfleet_NAME`."""

import math
import time
from collections import defaultdict
from statistics import fmean
from typing import Any

from ray.util.metrics import Gauge

_PUBLISH_SECONDS = 2.0  # Ray passes them on only every ten

# Totals are gauges too: they go on from a resumed run's, and updates can go back to a checkpoint.
_FIGURES = {
    "steps": "Agent actions in all",
    "updates": "Gradient steps in all",
    "steps_per_second": "Agent actions a second",
    "updates_per_second": "Gradient steps a second",
    "train_score": "Mean score of the recent training episodes",
    "eval_score": "Mean score of the last evaluation",
    "loss": "The learner's recent loss",
    "mean_max_q": "Mean of the highest Q-value in a fixed set of states",
    "replay_size": "Transitions in the replay",
    "replay_bytes": "Bytes in the replay",
    "samples_per_insert": "Transitions sampled for each one stored after the warm-up",
    "weight_lag": "Updates by which the actors' weights are behind",
    "actors": "Actor processes",
    "restarts": "Restarts of the roles",
}


class RayMetrics:
    def __init__(self, run_name: str) -> None:
        # Ray takes only ASCII in a tag.
        self._tags = {"run": run_name.encode("ascii", "backslashreplace").decode()}
        self._gauges = {k: Gauge(f"qfleet_{k}", text, ("run",)) for k, text in _FIGURES.items()}
        self._waiting = Gauge("qfleet_waiting", "Share of time spent waiting", ("run", "role"))
        self._published_at = -math.inf

    def publish(self, status: dict[str, Any]) -> None:
        if time.monotonic() - self._published_at < _PUBLISH_SECONDS:
            return
        self._published_at = time.monotonic()
        for key, gauge in self._gauges.items():
            gauge.set(status[key], self._tags)
        # A mean for each kind of role, so that hundreds of actors make one series.
        shares = defaultdict(list)
        for role in status["roles"]:
            shares[role["role"]].append(role["waiting"])
        for kind, values in shares.items():
            self._waiting.set(fmean(values), self._tags | {"role": kind})
