"""What the coordinator knows of one role."""

from collections import deque
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from qfleet.fleet.base import STALL_SECONDS, WORK, Kind, Reported

WINDOW_SECONDS = 5.0


class _Reading(NamedTuple):
    seconds: float
    work: int
    waits: dict[str, float]


@dataclass
class RoleState:
    name: str
    kind: Kind
    index: int
    rank: int = 0  # an actor's place among those that stay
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
    stalled: float = 0.0  # seconds without progress
    stalled_where: str | None = None
    was_stuck: bool = False
    _readings: deque[_Reading] = field(default_factory=deque)
    _rate: float = 0.0
    _waiting: dict[str, float] = field(default_factory=dict)

    def forget_life(self) -> None:
        self.pid = self.node = self.address = None
        self.counters, self.gauges, self.done = {}, {}, False
        self.stalled, self.was_stuck = 0.0, False
        self.forget_pace()

    def forget_pace(self) -> None:
        self._readings.clear()
        self._rate, self._waiting = 0.0, {}

    def hear(self, news: Reported) -> dict[str, int]:
        """Returns how much each counter has grown."""
        report, readings = news.report, self._readings
        growth = {key: n - self.counters.get(key, 0) for key, n in report.counters.items()}
        self.counters, self.gauges, self.done = report.counters, report.gauges, report.done
        self.inserts += growth.get("inserts", 0)
        self.stalled = 0.0
        readings.append(_Reading(news.seconds, report.counters[WORK[self.kind]], news.waits))
        while len(readings) > 2 and news.seconds - readings[1].seconds > WINDOW_SECONDS:
            readings.popleft()
        old, new = readings[0], readings[-1]
        if span := new.seconds - old.seconds:
            self._rate = (new.work - old.work) / span
            self._waiting = {k: (s - old.waits.get(k, 0)) / span for k, s in new.waits.items()}
        return growth

    @property
    def age(self) -> float:
        """At its last report."""
        return self._readings[-1].seconds if self._readings else 0.0

    @property
    def stuck(self) -> bool:
        return self.stalled > STALL_SECONDS

    @property
    def rate(self) -> float:
        """Its own kind of work, a second."""
        return 0.0 if self.stuck else self._rate

    def waiting(self, reason: str | None = None) -> float:
        """The share of its recent time spent waiting, for this or for anything."""
        return min(1.0, self._waiting.get(reason, 0.0) if reason else sum(self._waiting.values()))

    def stall(self) -> str:
        """What to say after its name."""
        if self.stalled_where:
            return f"has made no progress for {self.stalled:.0f} s, {self.stalled_where}"
        return f"has not answered for {self.stalled:.0f} s"

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "role": self.kind,
            "pid": self.pid,
            "node": self.node,
            "restarts": self.restarts,
            "rate": self.rate,
            "waiting": self.waiting(),
            "stalled_seconds": self.stalled if self.stuck else None,
            **({"epsilon": None} if self.kind == "actor" else {}),
            **self.gauges,
        }
