"""What the coordinator knows of one role."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qfleet.fleet.base import WORK, Kind, Reported

WINDOW_SECONDS = 5.0


class _Reading(NamedTuple):
    seconds: float
    work: int
    waits: dict[str, float]


@dataclass
class Member:
    name: str
    kind: Kind
    index: int
    restarts: int = 0
    inserts: int = 0  # a shard's, over all its lives
    failures: int = 0  # in a row, each soon after a start
    size_when_lost: int | None = None
    finish: bool = False

    # Of its present life:
    pid: int | None = None
    node: str | None = None
    address: Any = None
    counters: dict[str, int] = field(default_factory=dict)
    gauges: dict[str, float] = field(default_factory=dict)
    done: bool = False
    heard_at: float = field(default_factory=time.monotonic)
    _readings: deque[_Reading] = field(default_factory=deque)

    def forget_life(self) -> None:
        self.pid = self.node = self.address = None
        self.counters, self.gauges, self.done = {}, {}, False
        self.heard_at = time.monotonic()
        self._readings.clear()

    def hear(self, news: Reported) -> dict[str, int]:
        """Returns how much each counter has grown."""
        report = news.report
        growth = {key: n - self.counters.get(key, 0) for key, n in report.counters.items()}
        self.counters, self.gauges, self.done = report.counters, report.gauges, report.done
        self.inserts += growth.get("inserts", 0)
        self.heard_at = time.monotonic()
        self._readings.append(_Reading(news.seconds, report.counters[WORK[self.kind]], news.waits))
        while len(self._readings) > 2 and news.seconds - self._readings[1].seconds > WINDOW_SECONDS:
            self._readings.popleft()
        return growth

    @property
    def age(self) -> float:
        return self._readings[-1].seconds if self._readings else 0.0

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self.heard_at

    @property
    def rate(self) -> float:
        """Its own kind of work, a second."""
        if not self._span or self.silent_seconds > WINDOW_SECONDS:
            return 0.0
        return (self._readings[-1].work - self._readings[0].work) / self._span

    def waiting(self, reason: str | None = None) -> float:
        """The share of its recent time spent waiting, for this or for anything."""
        if not self._span:
            return 0.0
        old, new = self._readings[0].waits, self._readings[-1].waits
        waited = sum(new[key] - old.get(key, 0) for key in new if reason in (None, key))
        return min(1.0, waited / self._span)

    @property
    def _span(self) -> float:
        return self._readings[-1].seconds - self._readings[0].seconds if self._readings else 0.0

    def describe(self) -> dict[str, Any]:
        facts: dict[str, Any] = {
            "name": self.name,
            "role": self.kind,
            "pid": self.pid,
            "node": self.node,
        }
        facts |= {"restarts": self.restarts, "rate": self.rate, "waiting": self.waiting()}
        return facts | ({"epsilon": None} if self.kind == "actor" else {}) | self.gauges
