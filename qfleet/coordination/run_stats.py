"""A run's totals, and its status as users see it."""

import time
from collections import Counter, deque
from collections.abc import Iterable
from statistics import fmean
from typing import Any

from qfleet.coordination import bottleneck
from qfleet.coordination.bottleneck import Diagnosis
from qfleet.coordination.role_state import RoleState
from qfleet.coordination.symptoms import symptoms
from qfleet.metrics import METRICS, TOTALS, Gauge
from qfleet.run import LIVE, score_is_final
from qfleet_actors.scores import mean_info
from qfleet_actors.seen import Seen
from qfleet_core.roles import RatioOrigin
from qfleet_core.settings.config import MAX_ACTORS, Config

_RECENT_EPISODES = 20
_RECENT_EVENTS = 10
_SCORES = ("train_score", "eval_score", "eval_at_steps", "eval_at_updates")


class RunStats:
    def __init__(
        self, config: Config, before: dict[str, Any], scores: Iterable[float], started: float
    ) -> None:
        """A resumed run goes on from the status `before`, and from these episodes' scores."""
        self._config = config
        self._started = started - before.get("wall_seconds", 0.0)
        self.ratio_origin = RatioOrigin()
        self.roles: dict[str, RoleState] = {}
        self.totals = Counter({key: before.get(key, 0) for key in (*TOTALS, "updates")})
        self.scores: deque[float] = deque(scores, _RECENT_EPISODES)
        self.infos: deque[dict[str, float]] = deque(maxlen=_RECENT_EPISODES)
        self.seen = Seen(**before.get("seen", {}))
        self.events: deque[dict[str, Any]] = deque(before.get("events", ()), _RECENT_EVENTS)
        self.facts: dict[str, Any] = {
            "state": "starting",
            "reason": None,
            "solved": False,
            **{key: before.get(key) for key in _SCORES},
            **{key: before.get(key, {}) for key in ("train_info", "eval_info")},
            "dashboard_url": None,
            "actor_limit": MAX_ACTORS,
            "waiting_for": None,
            "ending": None,  # the state and the reason to come, once the last checkpoint is safe
        }
        self._last_sums = dict(before)
        self._diagnosis = Diagnosis(None, "starting")

    @property
    def wall_seconds(self) -> float:
        return time.monotonic() - self._started

    def of_kind(self, kind: str) -> list[RoleState]:
        return [role for role in self.roles.values() if role.kind == kind]

    def _final_evaluator(self) -> RoleState | None:
        evaluator = self.roles.get("evaluator")
        return evaluator if evaluator and evaluator.finish and self.facts["state"] in LIVE else None

    def _diagnose(self) -> Diagnosis:
        """An ended run keeps the last diagnosis of its training."""
        if self.facts["state"] not in LIVE or "learner" not in self.roles:
            return self._diagnosis
        if evaluator := self._final_evaluator():
            stall = f"; the evaluator {evaluator.stall()}" * evaluator.stuck
            return Diagnosis(None, f"evaluating the final weights, which Ctrl-C skips{stall}")
        if not all(actor.finish for actor in self.of_kind("actor")):
            paced = self._config.samples_per_insert != "off"
            self._diagnosis = bottleneck.diagnose(list(self.roles.values()), paced)
        return self._diagnosis

    def figures(self) -> dict[str, Any]:
        """The numbers that are logged over time. One that is not known yet is None."""
        actors, learners = self.of_kind("actor"), self.of_kind("learner")
        origin = self.ratio_origin
        samples = origin.samples_by(self.totals["updates"], self._config.batch_size)
        learned_from = self.totals["inserts"] - (origin.inserts or self._config.warmup)
        ratio = (samples - origin.samples) / learned_from if learned_from > 0 else None
        return {
            "wall_seconds": self.wall_seconds,
            **{key: self.totals[key] for key in (*TOTALS, "updates")},
            "samples": samples,
            "train_score": fmean(self.scores) if self.scores else self.facts["train_score"],
            "steps_per_second": sum(actor.rate for actor in actors),
            "updates_per_second": sum(learner.rate for learner in learners),
            "samples_per_insert": ratio,
            **{name: self._read(name, m.gauge) for name, m in METRICS.items() if m.gauge},
            "actors": len(actors),
        }

    def _read(self, name: str, gauge: Gauge) -> float | None:
        roles = self.of_kind(gauge.role)
        values = [role.gauges[gauge.name] for role in roles if gauge.name in role.gauges]
        if not gauge.summed:
            return fmean(values) if values else None
        # A shard that is starting is not empty: the last sum stands until all have reported.
        if values and (gauge.role != "shard" or len(values) == len(roles)):
            self._last_sums[name] = int(sum(values))
        return self._last_sums.get(name, 0)

    def train_info(self) -> dict[str, float]:
        return mean_info(self.infos) or self.facts["train_info"]

    def status(self) -> dict[str, Any]:
        diagnosis, status = self._diagnose(), self.facts | self.figures()
        learning = (status[key] for key in ("steps", "updates", "mean_max_q"))
        return status | {
            "train_info": self.train_info(),
            "seen": dict(vars(self.seen)),
            "symptoms": symptoms(self._config, self.seen, *learning),
            "evaluating_final_weights": self._final_evaluator() is not None,
            "eval_is_final": score_is_final(status),
            "bottleneck": diagnosis.stage,
            "advice": diagnosis.advice,
            "roles": [role.describe() for role in self.roles.values()],
            "events": list(self.events),
        }
