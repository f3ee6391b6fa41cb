"""A run from its start to its end: the budget, users' requests, and an orderly finish."""

import math
import time
from collections.abc import Callable

from qfleet.coordination import bottleneck
from qfleet.coordination.member import WINDOW_SECONDS, Member
from qfleet.coordination.roster import Roster
from qfleet.coordination.scribe import Scribe
from qfleet.coordination.tally import Tally
from qfleet.planning.plan import Plan
from qfleet.run import Run

_STEER_SECONDS = 0.1
_PATIENCE_SECONDS = 15.0  # for actors, shards and the last evaluation
_LEARNER_PATIENCE_SECONDS = 60.0


class Coordinator:
    def __init__(
        self,
        plan: Plan,
        run: Run,
        tally: Tally,
        scribe: Scribe,
        roster: Roster,
        interrupted: Callable[[], bool],
        started: float,
    ) -> None:
        self._plan = plan
        self._config = plan.config
        self._run = run
        self._tally = tally
        self._scribe = scribe
        self._roster = roster
        self._interrupted = interrupted
        self._deadline = started + (plan.config.time or math.inf)
        self._auto = plan.config.actors == "auto"
        self._stop_requested = False
        self._steered_at = self._resized_at = 0.0

    def run(self) -> tuple[str, str]:
        """Returns the run's final state and the reason for it."""
        self._roster.start(self._plan.actors)
        while not (ending := self._ending()):
            self._roster.exchange()
            if time.monotonic() - self._steered_at > _STEER_SECONDS:
                self._steered_at = time.monotonic()
                self._steer()
            self._scribe.tick()
        self._wind_down()
        return self._ending() or ending

    def _stopping(self) -> bool:
        self._stop_requested |= self._run.take_request("stop") is not None
        return self._stop_requested or self._interrupted()

    def _ending(self) -> tuple[str, str] | None:
        if self._tally.facts["solved"]:
            return "finished", f"Reached a score of {self._config.until_score:g}, twice."
        if self._stopping():
            return "stopped", "Stopped on request."
        if counter := self._spent_counter():
            return "finished", f"Reached {getattr(self._config, counter):,} {counter}."
        if time.monotonic() >= self._deadline:
            return "finished", f"Reached {self._config.time:g} seconds."
        return None

    def _spent_counter(self) -> str | None:
        for counter in ("steps", "episodes"):
            if self._tally.totals[counter] >= (getattr(self._config, counter) or math.inf):
                return counter
        return None

    def _steer(self) -> None:
        tally = self._tally
        tally.diagnose()
        if tally.totals["steps"] and all(member.counters for member in self._essentials()):
            tally.facts["state"] = "running"
        wanted = self._roster.wanted_actors
        if request := self._run.take_request("scale"):
            self._auto = request["actors"] == "auto"
            wanted = wanted if self._auto else request["actors"]
        elif self._auto and self._measured():
            learner = tally.members["learner"]
            wanted = bottleneck.right_size(learner, tally.of_kind("actor"), self._plan.max_actors)
        if wanted != self._roster.wanted_actors:
            self._scribe.event(f"Going from {self._roster.wanted_actors} to {wanted} actors.")
            self._roster.resize(wanted)
            self._resized_at = time.monotonic()

    def _essentials(self) -> list[Member]:
        """On a cluster a run goes ahead while some of its actors still wait for a node."""
        kinds = ("learner", "shard", *["actor"] * (not self._plan.hardware.cluster))
        return [member for member in self._tally.members.values() if member.kind in kinds]

    def _measured(self) -> bool:
        """Whether the waiting times describe the fleet as it is now."""
        settled = time.monotonic() - self._resized_at > 1.5 * WINDOW_SECONDS
        grown = all(member.age > WINDOW_SECONDS for member in self._tally.members.values())
        return settled and grown and self._tally.totals["updates"] > 0

    def _wind_down(self) -> None:
        """Each stage hands what it holds to the next, so that no step is lost."""
        tally, roster = self._tally, self._roster
        self._finish(tally.of_kind("actor"), _PATIENCE_SECONDS)
        learner = tally.members["learner"]
        if self._spent_counter() and self._config.samples_per_insert != "off":
            roster.settle = learner.finish = True
            self._until(lambda: learner.done or self._cut_short(), math.inf)
            roster.settle = False
        learner.finish = True
        if not self._until(lambda: learner.done, _LEARNER_PATIENCE_SECONDS):
            self._scribe.event("The learner does not answer. Its last checkpoint stands.")
        if tally.totals["updates"] and not (tally.facts["solved"] or self._stopping()):
            roster.start_evaluator()
            for evaluator in tally.of_kind("evaluator"):
                evaluator.finish = True
        self._finish(tally.of_kind("shard"), _PATIENCE_SECONDS)
        evaluating = [member for member in tally.of_kind("evaluator") if member.finish]
        self._until(lambda: self._stopping() or all(m.done for m in evaluating), _PATIENCE_SECONDS)

    def _cut_short(self) -> bool:
        return self._tally.facts["solved"] or self._stopping() or time.monotonic() >= self._deadline

    def _finish(self, members: list[Member], seconds: float) -> None:
        for member in members:
            member.finish = True
        self._until(lambda: all(member.done or member.pid is None for member in members), seconds)

    def _until(self, condition: Callable[[], bool], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            self._roster.exchange()
            self._scribe.tick()
        return True
