"""A run's totals, and its status as users see it."""

import time
from collections import Counter, deque
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from qfleet.coordination import bottleneck
from qfleet.coordination.bottleneck import Diagnosis
from qfleet.coordination.member import Member
from qfleet.fleet.base import Kind
from qfleet.run import LIVE, score_is_final
from qfleet_core.config import MAX_ACTORS, Config

# The totals that go on over a resume.
CARRIED = ("steps", "episodes", "inserts", "late_priorities", "bad_messages", "restarts")
_RECENT_EPISODES, _LATEST_EPISODES = 20, 6
_RECENT_EVENTS = 10
_REPLAY = ("replay_size", "replay_bytes")
_SCORES = ("train_score", "eval_score", "eval_at_steps", "eval_at_updates")


class Tally:
    def __init__(
        self, config: Config, before: dict[str, Any], scores: Iterable[float], started: float
    ) -> None:
        """A resumed run goes on from the status `before`, and from these episodes' scores."""
        self._config = config
        self._started = started - before.get("wall_seconds", 0.0)
        self.members: dict[str, Member] = {}
        self.totals = Counter({key: before.get(key, 0) for key in (*CARRIED, "updates")})
        self.scores: deque[float] = deque(scores, _RECENT_EPISODES)
        self.events: deque[dict[str, Any]] = deque(before.get("events", ()), _RECENT_EVENTS)
        self.facts: dict[str, Any] = {
            "state": "starting",
            "reason": None,
            "solved": False,
            **{key: before.get(key) for key in _SCORES},
            "dashboard_url": None,
            "actor_limit": MAX_ACTORS,
            "waiting_for": None,
            "ending": None,  # the state and the reason to come, once the last checkpoint is safe
        }
        self._replay = {key: before.get(key, 0) for key in _REPLAY}
        self._diagnosis = Diagnosis(None, "starting")

    @property
    def wall_seconds(self) -> float:
        return time.monotonic() - self._started

    @property
    def latest_score(self) -> float | None:
        """Over fewer episodes than `train_score`, so it lags less."""
        return fmean(list(self.scores)[-_LATEST_EPISODES:]) if self.scores else None

    def of_kind(self, kind: Kind) -> list[Member]:
        return [member for member in self.members.values() if member.kind == kind]

    def _diagnose(self) -> Diagnosis:
        """An ended run keeps the last diagnosis of its training."""
        if self.facts["state"] not in LIVE or "learner" not in self.members:
            return self._diagnosis
        evaluator = self.members.get("evaluator")
        if evaluator and evaluator.finish:
            stall = f"; the evaluator {evaluator.stall()}" * evaluator.stuck
            return Diagnosis(None, f"evaluating the final weights, which Ctrl-C skips{stall}")
        if not all(actor.finish for actor in self.of_kind("actor")):
            paced = self._config.samples_per_insert != "off"
            self._diagnosis = bottleneck.diagnose(list(self.members.values()), paced)
        return self._diagnosis

    def figures(self) -> dict[str, Any]:
        """The numbers that are logged over time. One that is not known yet is None."""
        actors, shards = self.of_kind("actor"), self.of_kind("shard")
        learners = self.of_kind("learner")
        if shards and all(shard.gauges for shard in shards):  # one that is starting is not empty
            self._replay = {key: _sum(shards, key) for key in _REPLAY}
        samples = self.totals["updates"] * self._config.batch_size
        learned_from = self.totals["inserts"] - self._config.warmup
        return {
            "wall_seconds": self.wall_seconds,
            **{key: self.totals[key] for key in (*CARRIED, "updates")},
            "samples": samples,
            "train_score": fmean(self.scores) if self.scores else self.facts["train_score"],
            "steps_per_second": sum(actor.rate for actor in actors),
            "updates_per_second": sum(learner.rate for learner in learners),
            "samples_per_insert": samples / learned_from if learned_from > 0 else None,
            "loss": _mean(learners, "loss"),
            "mean_max_q": _mean(learners, "mean_max_q"),
            "epsilon": _mean(actors, "epsilon"),
            "weight_lag": _mean(actors, "weight_lag"),
            "unsent_steps": _sum(actors, "unsent"),
            **self._replay,
            "actors": len(actors),
        }

    def status(self) -> dict[str, Any]:
        diagnosis, status = self._diagnose(), self.facts | self.figures()
        return status | {
            "eval_is_final": score_is_final(status),
            "bottleneck": diagnosis.stage,
            "advice": diagnosis.advice,
            "roles": [member.describe() for member in self.members.values()],
            "events": list(self.events),
        }


def _sum(members: list[Member], gauge: str) -> int:
    return int(sum(member.gauges.get(gauge, 0) for member in members))


def _mean(members: list[Member], gauge: str) -> float | None:
    values = [member.gauges[gauge] for member in members if gauge in member.gauges]
    return fmean(values) if values else None
