"""A run's totals, and its status as users see it."""

import time
from collections import Counter, deque
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from qfleet.coordination import bottleneck
from qfleet.coordination.bottleneck import Diagnosis
from qfleet.coordination.role_state import RoleState
from qfleet.fleet.base import Kind
from qfleet.run import LIVE, score_is_final
from qfleet_core.settings.config import MAX_ACTORS, Config

# The totals that go on over a resume.
CARRIED = ("steps", "episodes", "inserts", "late_priorities", "bad_messages", "restarts")
_RECENT_EPISODES, _LATEST_EPISODES = 20, 6
_RECENT_EVENTS = 10
_REPLAY = ("replay_size", "replay_bytes")
_SCORES = ("train_score", "eval_score", "eval_at_steps", "eval_at_updates")


class RunStats:
    def __init__(
        self, config: Config, before: dict[str, Any], scores: Iterable[float], started: float
    ) -> None:
        """A resumed run goes on from the status `before`, and from these episodes' scores."""
        self._config = config
        self._started = started - before.get("wall_seconds", 0.0)
        self.roles: dict[str, RoleState] = {}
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

    def of_kind(self, kind: Kind) -> list[RoleState]:
        return [role for role in self.roles.values() if role.kind == kind]

    def _diagnose(self) -> Diagnosis:
        """An ended run keeps the last diagnosis of its training."""
        if self.facts["state"] not in LIVE or "learner" not in self.roles:
            return self._diagnosis
        evaluator = self.roles.get("evaluator")
        if evaluator and evaluator.finish:
            stall = f"; the evaluator {evaluator.stall()}" * evaluator.stuck
            return Diagnosis(None, f"evaluating the final weights, which Ctrl-C skips{stall}")
        if not all(actor.finish for actor in self.of_kind("actor")):
            paced = self._config.samples_per_insert != "off"
            self._diagnosis = bottleneck.diagnose(list(self.roles.values()), paced)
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
            "roles": [role.describe() for role in self.roles.values()],
            "events": list(self.events),
        }


def _sum(roles: list[RoleState], gauge: str) -> int:
    return int(sum(role.gauges.get(gauge, 0) for role in roles))


def _mean(roles: list[RoleState], gauge: str) -> float | None:
    values = [role.gauges[gauge] for role in roles if gauge in role.gauges]
    return fmean(values) if values else None
