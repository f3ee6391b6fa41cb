"""Keeps the right roles alive: starts them, hears their news, and brings back those that fail."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from qfleet.coordination import restarts
from qfleet.coordination.role_state import RoleState
from qfleet.coordination.run_stats import RunStats
from qfleet.coordination.run_writer import RunWriter
from qfleet.fleet.base import WORK, Fleet, Kind, Launch, Lost, Pulse, Reported, Restart, Started
from qfleet.planning.plan import Plan
from qfleet_actors.eval_schedule import latest_score
from qfleet_actors.scores import Episode, Evaluation
from qfleet_actors.seen import Seen
from qfleet_core.roles import Directive
from qfleet_learner.checkpoint import Checkpoint
from qfleet_replay.resharding import reshard


class Supervisor:
    def __init__(
        self,
        plan: Plan,
        fleet: Fleet,
        stats: RunStats,
        writer: RunWriter,
        replay_folder: Path,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.wanted_actors = 0
        self._plan = plan
        self._config = plan.config
        self._fleet = fleet
        self._stats = stats
        self._writer = writer
        self._roles = stats.roles
        self._replay_folder = replay_folder
        self._checkpoint = checkpoint
        self._settle = False
        self._launches = 0
        self._playing: set[str] = set()
        self._surplus: set[str] = set()  # actors that go once they have handed in their steps
        # The evaluator starts late, when the others have shown that the user's code works.
        self._under_way: set[Kind] = {"evaluator"}

    def start(self) -> None:
        self._add("learner")
        shards = self._config.shards
        journals = [self._journal_of(i) for i in range(shards)]
        reshard(self._replay_folder, journals, self._config.capacity)
        for i in range(shards):
            self._add("shard", i, inserts=(self._stats.totals["inserts"] + i) // shards)
        self.resize(self._plan.actors)
        if self._config.eval_every:  # or it would miss the first points
            self.start_evaluator()

    def start_evaluator(self) -> None:
        if self._config.eval_share and "evaluator" not in self._roles:
            self._add("evaluator")

    def resize(self, actors: int) -> None:
        self.wanted_actors = actors
        present = [r.name for r in self._stats.of_kind("actor") if r.name not in self._surplus]
        present = self._fleet.best_placed(present)
        staying = [self._roles[name] for name in present[:actors]]
        self._surplus.update(present[actors:])
        self.finish([self._roles[name] for name in present[actors:]])
        free = (i for i in itertools.count() if f"actor-{i}" not in self._roles)
        staying += [self._add("actor", next(free)) for _ in range(actors - len(staying))]
        for rank, role in enumerate(sorted(staying, key=lambda role: role.index)):
            role.rank = rank

    def finish(self, roles: Iterable[RoleState], settle: bool = False) -> None:
        """Have these hand over what they hold. With `settle`, they first do the work they owe."""
        self._settle = settle
        for role in roles:
            role.finish = True
            self._fleet.hurry([role.name])
            if role.name in self._surplus and role.pid is None:
                self._dismiss(role)

    def release_actors(self) -> None:
        """When training is over, their nodes need not wait for the rest."""
        for role in self._stats.of_kind("actor"):
            self._fleet.drop(role.name, "Training has ended.")
            role.stalled = 0.0
            role.forget_pace()

    def exchange(self) -> None:
        gone: set[str] = set()  # whatever else has come from these is of a past life
        for news in self._fleet.exchange(self._directive_for):
            if news.name in gone or not (role := self._roles.get(news.name)):
                continue
            match news:
                case Started():
                    self._welcome(role, news)
                case Reported():
                    self._hear(role, news)
                case Pulse():
                    news = self._check_pulse(role, news) or news
            if isinstance(news, Lost):
                gone.add(role.name)
                self._revive(role, news)
        if self._stats.totals["updates"] and not self._config.one_env:
            self.start_evaluator()  # no sooner, or its start would hold up the others'

    def _add(self, kind: Kind, index: int = 0, inserts: int = 0) -> RoleState:
        role = RoleState(Launch(kind, index).name, kind, index, inserts=inserts)
        self._roles[role.name] = role
        self._launch(role)
        return role

    def _launch(self, role: RoleState, restart: Restart | None = None) -> None:
        self._launches += 1
        journal = role.kind == "shard" and self._config.save_replay
        launch = Launch(
            role.kind,
            role.index,
            life=(self._stats.totals["steps"], self._launches),
            checkpoint=self._checkpoint if role.kind == "learner" else None,
            inserts=role.inserts,
            folder=self._journal_of(role.index) if journal else None,
            restart=restart,
        )
        self._fleet.start(launch)

    def _dismiss(self, role: RoleState) -> None:
        self._fleet.drop(role.name, "The run was scaled down.")
        del self._roles[role.name]
        self._playing.discard(role.name)
        self._surplus.discard(role.name)

    def _journal_of(self, shard: int) -> Path:
        return self._replay_folder / f"shard-{shard}"

    def _directive_for(self, name: str) -> Directive:
        role, totals = self._roles[name], self._stats.totals
        shards = (self._roles[f"shard-{i}"] for i in range(self._config.shards))
        return Directive(
            shards=tuple(shard.address for shard in shards),
            actors=self.wanted_actors,
            playing=max(1, len(self._playing)),
            rank=role.rank,
            steps=totals["steps"],
            episodes=totals["episodes"],
            updates=totals["updates"],
            ratio_origin=self._stats.ratio_origin,
            latest_score=latest_score(self._stats.scores) if role.kind == "evaluator" else None,
            counted=role.counters,
            finish=role.finish,
            settle=role.finish and self._settle,
        )

    def _welcome(self, role: RoleState, news: Started) -> None:
        role.forget_life()
        role.pid, role.node, role.address = news.pid, news.node, news.address
        if role.kind == "actor":
            self._playing.add(role.name)
        elif role.kind == "shard":
            self._fleet.hurry(self._roles)  # they all need its address

    def _hear(self, role: RoleState, news: Reported) -> None:
        growth = role.hear(news)
        if role.kind == "learner":  # not a sum: it goes back when the learner does
            self._stats.totals["updates"] = role.counters["updates"]
        else:
            self._stats.totals.update(growth)
        if role.rate or (role.kind != "learner" and role.counters[WORK[role.kind]]):
            self._under_way.add(role.kind)
        if role.size_when_lost is not None:
            self._writer.event(
                f"{role.name} is back on {role.node} with {role.gauges['restored']:,.0f} "
                f"transitions; it had {role.size_when_lost:,}."
            )
            role.size_when_lost = None
        for event in news.report.events:
            match event:
                case Checkpoint():
                    self._checkpoint = event
                    self._writer.checkpoint(event)
                case Evaluation():
                    if not self._stats.facts["solved"]:
                        self._writer.evaluation(event)
                case str():
                    self._writer.event(event)
                case Seen():
                    self._stats.seen.include(event)
                case Episode():
                    self._writer.episode(event)
        if role.done and role.name in self._surplus:
            self._dismiss(role)

    def _check_pulse(self, role: RoleState, pulse: Pulse) -> Lost | None:
        role.stalled, role.stalled_where = pulse.stalled, pulse.where
        limit = self._config.hang_timeout
        if role.stalled > limit:
            return Lost(role.name, f"it {role.stall()}", "hung")
        if role.stuck and not role.was_stuck:  # once, for a slow simulator's sake
            role.was_stuck = True
            self._writer.event(
                f"{role.name} {role.stall()}. It restarts after {limit:g} s (hang_timeout)."
            )
        return None

    def _revive(self, role: RoleState, lost: Lost) -> None:
        if role.name in self._surplus:
            self._dismiss(role)
            return
        peers = self._stats.of_kind(role.kind)
        restarts.count_failure(role, lost, peers, role.kind in self._under_way)
        role.restarts += 1
        self._stats.totals["restarts"] += 1
        restart = restarts.describe_restart(role, lost, self._write_off(role))
        self._fleet.drop(role.name, restart.message, failed=True)
        self._playing.discard(role.name)
        role.forget_life()
        self._launch(role, restart)
        self._writer.event(restart.message)

    def _write_off(self, role: RoleState) -> str:
        """Takes what a role has lost out of the totals, and says what that is."""
        if role.kind == "learner":
            kept = self._checkpoint.updates if self._checkpoint else 0
            lost = self._stats.totals["updates"] - kept
            self._stats.totals["updates"] = kept
            return f"It goes back {lost:,} updates, to its checkpoint."
        if role.kind == "shard":
            if "replay_size" in role.gauges:
                role.size_when_lost = int(role.gauges["replay_size"])
            return "The segments on their way to it are lost."
        if role.kind == "evaluator":
            return "An evaluation under way is lost."
        return f"About {role.gauges.get('unsent', 0):,.0f} steps that it had not sent are lost."
