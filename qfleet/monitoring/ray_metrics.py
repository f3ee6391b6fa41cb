"""A run's status as Ray metrics, which Prometheus sees as `ray_qfleet_NAME`."""

import math
import time
from collections import defaultdict
from statistics import fmean
from typing import Any

from ray.util.metrics import Gauge

from qfleet.metrics import METRICS

_PUBLISH_SECONDS = 2.0  # Ray passes them on only every ten


class RayMetrics:
    def __init__(self, run_name: str) -> None:
        # Ray takes only ASCII in a tag.
        self._tags = {"run": run_name.encode("ascii", "backslashreplace").decode()}
        # Totals are gauges too: they go on over a resume, and updates can go back to a checkpoint.
        self._gauges = {
            name: Gauge(f"qfleet_{name}", metric.title, ("run",))
            for name, metric in METRICS.items()
            if metric.prometheus
        }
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
