"""The size of the fleet: what users ask for, what `auto` wants, and what still waits for a node."""

import time

from qfleet.coordination import bottleneck
from qfleet.coordination.role_state import WINDOW_SECONDS
from qfleet.coordination.run_stats import RunStats
from qfleet.coordination.run_writer import RunWriter
from qfleet.coordination.supervisor import Supervisor
from qfleet.fleet.base import Fleet, Room
from qfleet.planning import sizing
from qfleet.planning.plan import Plan
from qfleet.status_view import count

_SURVEY_SECONDS = 2.0


class Scaler:
    def __init__(
        self, plan: Plan, fleet: Fleet, supervisor: Supervisor, stats: RunStats, writer: RunWriter
    ) -> None:
        self._plan = plan
        self._fleet = fleet
        self._supervisor = supervisor
        self._stats = stats
        self._writer = writer
        self._auto = plan.config.actors == "auto"
        self._surveyed_at = self._resized_at = 0.0

    def request(self, actors: int | str) -> None:
        self._auto = actors == "auto"
        if isinstance(actors, int):
            self._resize(actors)

    def tick(self) -> None:
        if time.monotonic() - self._surveyed_at < _SURVEY_SECONDS:
            return
        self._surveyed_at = time.monotonic()
        room = self._fleet.room()
        self._stats.facts["actor_limit"] = sizing.actor_limit(self._plan.config, room.hardware)
        self._note_waiting(room)
        if self._auto:
            self._resize(self._right_size(room))

    def _resize(self, actors: int) -> None:
        if actors != (before := self._supervisor.wanted_actors):
            self._supervisor.resize(actors)
            self._resized_at, self._surveyed_at = time.monotonic(), 0.0
            self._writer.event(f"Going from {before} to {actors} actors.")

    def _right_size(self, room: Room) -> int:
        config, spec, wanted = self._plan.config, self._plan.spec, self._supervisor.wanted_actors
        if config.samples_per_insert == "off":  # no one ever waits: take the cores that are up
            return max(wanted, sizing.spare_cores(config, spec, room.hardware))
        unplaced = {launch.name for launch in room.unplaced}
        placed = [r for r in self._stats.roles.values() if r.name not in unplaced]
        actors = [role for role in placed if role.kind == "actor"]
        # The waiting times must describe the fleet as it is now.
        settled = time.monotonic() - self._resized_at > 1.5 * WINDOW_SECONDS
        steady = all(
            r.age > WINDOW_SECONDS and not r.stuck for r in placed if r.kind != "evaluator"
        )
        if not (actors and settled and steady and self._stats.totals["updates"]):
            return wanted
        limit = sizing.auto_limit(config, spec, room.hardware)
        size = bottleneck.right_size(self._stats.roles["learner"], actors, limit)
        # More are asked for only when those that were asked for have come.
        return wanted if unplaced and size >= len(actors) else size

    def _note_waiting(self, room: Room) -> None:
        facts = self._stats.facts
        if not room.unplaced:
            facts["waiting_for"] = None
            return
        before, what = facts["waiting_for"], self._lacking(room)
        since = before["since"] if before else self._stats.wall_seconds
        facts["waiting_for"] = {"what": what, "since": since}
        if not before:
            self._writer.event(f"Waiting for {what}.")

    def _lacking(self, room: Room) -> str:
        actors = sum(launch.kind == "actor" for launch in room.unplaced)
        needs = [f"{count(actors, 'CPU')} for {count(actors, 'actor')}"] * bool(actors)
        if actors < len(room.unplaced):
            needs.insert(
                0, f"a {'GPU' if self._plan.config.device == 'cuda' else 'node'} for the learner"
            )
        if room.at_its_limit:
            source = "which the autoscaler cannot provide within its limits"
        elif room.hardware.autoscaling:
            source = "from the autoscaler"
        else:
            source = "until other jobs make room or a node joins"
        return f"{' and '.join(needs)}, {source}"
