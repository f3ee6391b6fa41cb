"""A run from its start to its end: the budget, users' requests, and an orderly finish."""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

from qfleet.coordination.role_state import RoleState
from qfleet.coordination.run_stats import RunStats
from qfleet.coordination.run_writer import RunWriter
from qfleet.coordination.scaling import Scaler
from qfleet.coordination.supervisor import Supervisor
from qfleet.planning.plan import Plan
from qfleet.run import Run

_STEER_SECONDS = 0.1
_PATIENCE_SECONDS = 15.0  # for actors and shards
_LEARNER_PATIENCE_SECONDS = 60.0
_EVALUATION_AFTER_A_STOP_SECONDS = 60.0


class Ending(NamedTuple):
    state: str
    reason: str


class Coordinator:
    def __init__(
        self,
        plan: Plan,
        run: Run,
        stats: RunStats,
        writer: RunWriter,
        supervisor: Supervisor,
        scaler: Scaler,
        interrupted: Callable[[], bool],
        started: float,
    ) -> None:
        self._config = plan.config
        self._on_cluster = plan.hardware.cluster
        self._run = run
        self._stats = stats
        self._writer = writer
        self._supervisor = supervisor
        self._scaler = scaler
        self._interrupted = interrupted
        self._deadline = started + (plan.config.time or math.inf)
        self._stop_requests = 0
        self._steered_at = 0.0

    def run(self) -> Ending:
        self._supervisor.start()
        while not (ending := self._ending()):
            self._supervisor.exchange()
            if time.monotonic() - self._steered_at > _STEER_SECONDS:
                self._steered_at = time.monotonic()
                self._steer()
            self._writer.tick()
        ending = self._end_training(ending)
        self._evaluate_final_weights()
        return self._solved() or ending

    def _count_stop_requests(self) -> int:
        self._stop_requests += self._run.take_request("stop") is not None
        return self._stop_requests

    def _stopping(self) -> bool:
        return bool(self._count_stop_requests()) or self._interrupted()

    def _solved(self) -> Ending | None:
        if self._stats.facts["solved"]:
            return Ending("finished", f"Reached a score of {self._config.until_score:g}, twice.")
        return None

    def _ending(self) -> Ending | None:
        if solved := self._solved():
            return solved
        if self._stopping():
            return Ending("stopped", "Stopped on request.")
        if counter := self._spent_counter():
            return Ending("finished", f"Reached {getattr(self._config, counter):,} {counter}.")
        if time.monotonic() >= self._deadline:
            return Ending("finished", f"Reached {self._config.time:g} seconds.")
        return None

    def _spent_counter(self) -> str | None:
        for counter in ("steps", "episodes"):
            if self._stats.totals[counter] >= (getattr(self._config, counter) or math.inf):
                return counter
        return None

    def _steer(self) -> None:
        if self._stats.facts["state"] == "starting" and self._under_way():
            self._stats.facts["state"] = "running"
        if request := self._run.take_request("scale"):
            self._scaler.request(request["actors"])
        self._scaler.tick()

    def _under_way(self) -> bool:
        """On a cluster a run goes ahead with the actors that are there."""
        stats = self._stats
        playing = (any if self._on_cluster else all)(a.counters for a in stats.of_kind("actor"))
        others = (stats.roles["learner"], *stats.of_kind("shard"))
        return playing and stats.totals["steps"] > 0 and all(other.counters for other in others)

    def _end_training(self, ending: Ending) -> Ending:
        """Each stage hands what it holds to the next, so that no step is lost."""
        stats, supervisor, actors = self._stats, self._supervisor, self._stats.of_kind("actor")
        learner = stats.roles["learner"]
        stats.facts["waiting_for"] = None
        supervisor.finish(actors)
        if ending.state != "stopped":  # or the checkpoint comes first, as a kill may follow
            self._await(actors, _PATIENCE_SECONDS)
            if self._spent_counter() and self._config.samples_per_insert != "off":
                supervisor.finish([learner], settle=True)
                self._until(lambda: learner.done or self._cut_short())
            ending = self._ending() or ending
        supervisor.finish([learner])
        if not self._await([learner], _LEARNER_PATIENCE_SECONDS):
            self._writer.event("The learner does not answer. Its last checkpoint stands.")
        self._writer.finish_saving()
        stats.facts["ending"] = ending._asdict()
        self._writer.status()
        self._await(actors, _PATIENCE_SECONDS)
        supervisor.finish(stats.of_kind("shard"))
        self._await(stats.of_kind("shard"), _PATIENCE_SECONDS)
        self._writer.progress()
        return ending

    def _evaluate_final_weights(self) -> None:
        """However long it takes, unless the user says otherwise."""
        stats, requests = self._stats, self._count_stop_requests()

        def skipped() -> bool:
            return self._interrupted() or self._count_stop_requests() > requests

        trained = stats.roles["learner"].done and stats.totals["updates"]
        if not (self._config.eval_share and trained) or self._solved() or skipped():
            return
        self._supervisor.release_actors()
        self._supervisor.start_evaluator()
        evaluator = stats.roles["evaluator"]
        self._supervisor.finish([evaluator])
        seconds = _EVALUATION_AFTER_A_STOP_SECONDS if requests else math.inf
        self._until(lambda: evaluator.done or skipped(), seconds)
        self._writer.repeat_progress()

    def _cut_short(self) -> bool:
        return self._stats.facts["solved"] or self._stopping() or time.monotonic() >= self._deadline

    def _await(self, roles: list[RoleState], seconds: float) -> bool:
        """One that has not started holds nothing. A learner on its way back may still be needed."""

        def over(role: RoleState) -> bool:
            has_past = role.restarts or self._stats.totals["updates"]
            returning = role.kind == "learner" and has_past and not self._stopping()
            left = self._stats.roles.get(role.name) is not role
            return role.done or left or (role.pid is None and not returning)

        return self._until(lambda: all(map(over, roles)), seconds)

    def _until(self, condition: Callable[[], bool], seconds: float = math.inf) -> bool:
        """The time that the user's callback takes does not count."""
        while not condition():
            if seconds < 0:
                return False
            before = time.monotonic()
            self._supervisor.exchange()
            self._writer.tick()
            seconds -= min(0.5, time.monotonic() - before)
        return True
