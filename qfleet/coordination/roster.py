"""Keeps the right roles alive: starts them, hears their news, and brings back those that fail."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from qfleet.coordination import restarts
from qfleet.coordination.member import Member
from qfleet.coordination.scribe import Scribe
from qfleet.coordination.tally import Tally
from qfleet.fleet.base import WORK, Fleet, Kind, Launch, Lost, Pulse, Reported, Restart, Started
from qfleet.planning.plan import Plan
from qfleet_actors.scores import Evaluation
from qfleet_core.roles import Directive
from qfleet_learner.checkpoint import Checkpoint
from qfleet_replay.resharding import deal_chunks


class Roster:
    def __init__(
        self,
        plan: Plan,
        fleet: Fleet,
        tally: Tally,
        scribe: Scribe,
        replay_folder: Path,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.wanted_actors = 0
        self._plan = plan
        self._config = plan.config
        self._fleet = fleet
        self._tally = tally
        self._scribe = scribe
        self._members = tally.members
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
        deal_chunks(self._replay_folder, journals, self._config.capacity)
        for i in range(shards):
            self._add("shard", i, inserts=(self._tally.totals["inserts"] + i) // shards)
        self.resize(self._plan.actors)

    def start_evaluator(self) -> None:
        if self._config.eval_share and "evaluator" not in self._members:
            self._add("evaluator")

    def resize(self, actors: int) -> None:
        self.wanted_actors = actors
        present = [m.name for m in self._tally.of_kind("actor") if m.name not in self._surplus]
        present = self._fleet.best_placed(present)
        staying = [self._members[name] for name in present[:actors]]
        self._surplus.update(present[actors:])
        self.finish([self._members[name] for name in present[actors:]])
        free = (i for i in itertools.count() if f"actor-{i}" not in self._members)
        staying += [self._add("actor", next(free)) for _ in range(actors - len(staying))]
        for rank, member in enumerate(sorted(staying, key=lambda member: member.index)):
            member.rank = rank

    def finish(self, members: Iterable[Member], settle: bool = False) -> None:
        """Have these hand over what they hold. With `settle`, they first do the work they owe."""
        self._settle = settle
        for member in members:
            member.finish = True
            self._fleet.hurry([member.name])
            if member.name in self._surplus and member.pid is None:
                self._dismiss(member)

    def release_actors(self) -> None:
        """When training is over, their nodes need not wait for the rest."""
        for member in self._tally.of_kind("actor"):
            self._fleet.drop(member.name, "Training has ended.")
            member.stalled = 0.0
            member.forget_pace()

    def exchange(self) -> None:
        gone: set[str] = set()  # whatever else has come from these is of a past life
        for news in self._fleet.exchange(self._directive_for):
            if news.name in gone or not (member := self._members.get(news.name)):
                continue
            match news:
                case Started():
                    self._welcome(member, news)
                case Reported():
                    self._hear(member, news)
                case Pulse():
                    news = self._check_pulse(member, news) or news
            if isinstance(news, Lost):
                gone.add(member.name)
                self._revive(member, news)
        if self._tally.totals["updates"]:
            self.start_evaluator()  # no sooner, or its start would hold up the others'

    def _add(self, kind: Kind, index: int = 0, inserts: int = 0) -> Member:
        member = Member(Launch(kind, index).name, kind, index, inserts=inserts)
        self._members[member.name] = member
        self._launch(member)
        return member

    def _launch(self, member: Member, restart: Restart | None = None) -> None:
        self._launches += 1
        journal = member.kind == "shard" and self._config.save_replay
        launch = Launch(
            member.kind,
            member.index,
            life=(self._tally.totals["steps"], self._launches),
            checkpoint=self._checkpoint if member.kind == "learner" else None,
            inserts=member.inserts,
            folder=self._journal_of(member.index) if journal else None,
            restart=restart,
        )
        self._fleet.start(launch)

    def _dismiss(self, member: Member) -> None:
        self._fleet.drop(member.name, "The run was scaled down.")
        del self._members[member.name]
        self._playing.discard(member.name)
        self._surplus.discard(member.name)

    def _journal_of(self, shard: int) -> Path:
        return self._replay_folder / f"shard-{shard}"

    def _directive_for(self, name: str) -> Directive:
        member, totals = self._members[name], self._tally.totals
        shards = (self._members[f"shard-{i}"] for i in range(self._config.shards))
        return Directive(
            shards=tuple(shard.address for shard in shards),
            actors=self.wanted_actors,
            playing=max(1, len(self._playing)),
            rank=member.rank,
            steps=totals["steps"],
            episodes=totals["episodes"],
            updates=totals["updates"],
            latest_score=self._tally.latest_score if member.kind == "evaluator" else None,
            counted=member.counters,
            finish=member.finish,
            settle=member.finish and self._settle,
        )

    def _welcome(self, member: Member, news: Started) -> None:
        member.forget_life()
        member.pid, member.node, member.address = news.pid, news.node, news.address
        if member.kind == "actor":
            self._playing.add(member.name)
        elif member.kind == "shard":
            self._fleet.hurry(self._members)  # they all need its address

    def _hear(self, member: Member, news: Reported) -> None:
        growth = member.hear(news)
        if member.kind == "learner":  # not a sum: it goes back when the learner does
            self._tally.totals["updates"] = member.counters["updates"]
        else:
            self._tally.totals.update(growth)
        if member.rate or (member.kind != "learner" and member.counters[WORK[member.kind]]):
            self._under_way.add(member.kind)
        if member.size_when_lost is not None:
            self._scribe.event(
                f"{member.name} is back on {member.node} with {member.gauges['replay_size']:,.0f} "
                f"transitions; it had {member.size_when_lost:,}."
            )
            member.size_when_lost = None
        for event in news.report.events:
            match event:
                case Checkpoint():
                    self._checkpoint = event
                    self._scribe.checkpoint(event)
                case Evaluation():
                    if not self._tally.facts["solved"]:
                        self._scribe.evaluation(event)
                case str():
                    self._scribe.event(event)
                case _:
                    self._scribe.episode(event)
        if member.done and member.name in self._surplus:
            self._dismiss(member)

    def _check_pulse(self, member: Member, pulse: Pulse) -> Lost | None:
        member.stalled, member.stalled_where = pulse.stalled, pulse.where
        limit = self._config.hang_timeout
        if member.stalled > limit:
            return Lost(member.name, f"it {member.stall()}", "hung")
        if member.stuck and not member.was_stuck:  # once, for a slow simulator's sake
            member.was_stuck = True
            self._scribe.event(
                f"{member.name} {member.stall()}. It restarts after {limit:g} s (hang_timeout)."
            )
        return None

    def _revive(self, member: Member, lost: Lost) -> None:
        if member.name in self._surplus:
            self._dismiss(member)
            return
        peers = self._tally.of_kind(member.kind)
        restarts.count_failure(member, lost, peers, member.kind in self._under_way)
        member.restarts += 1
        self._tally.totals["restarts"] += 1
        restart = restarts.describe_restart(member, lost, self._write_off(member))
        self._fleet.drop(member.name, restart.message, failed=True)
        self._playing.discard(member.name)
        member.forget_life()
        self._launch(member, restart)
        self._scribe.event(restart.message)

    def _write_off(self, member: Member) -> str:
        """Takes what a role has lost out of the totals, and says what that is."""
        if member.kind == "learner":
            kept = self._checkpoint.updates if self._checkpoint else 0
            lost = self._tally.totals["updates"] - kept
            self._tally.totals["updates"] = kept
            return f"It goes back {lost:,} updates, to its checkpoint."
        if member.kind == "shard":
            if "replay_size" in member.gauges:
                member.size_when_lost = int(member.gauges["replay_size"])
            return "The segments on their way to it are lost."
        if member.kind == "evaluator":
            return "An evaluation under way is lost."
        return f"About {member.gauges.get('unsent', 0):,.0f} steps that it had not sent are lost."
