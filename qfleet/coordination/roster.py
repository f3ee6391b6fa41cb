"""Keeps the right roles alive: starts them, hears their news, and brings back those that die."""

import time
from pathlib import Path

from qfleet.coordination.member import Member
from qfleet.coordination.scribe import Scribe
from qfleet.coordination.tally import Tally
from qfleet.fleet.base import Fleet, Kind, Launch, Lost, Reported, Started
from qfleet_actors.scores import Evaluation
from qfleet_core.config import Config
from qfleet_core.errors import QfleetError
from qfleet_core.roles import Directive
from qfleet_learner.checkpoint import Checkpoint
from qfleet_replay.resharding import deal_chunks

_MAX_FAILURES = {True: 3, False: 10}  # in a row: by exceptions, by kills
_SETTLED_SECONDS = {True: 60.0, False: 5.0}  # a life this long starts the count anew
_SLOW_START_SECONDS = 10.0
_SURVEY_SECONDS = 3.0


class Roster:
    def __init__(
        self,
        config: Config,
        fleet: Fleet,
        tally: Tally,
        scribe: Scribe,
        replay_folder: Path,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.settle = False
        self.wanted_actors = 0
        self._config = config
        self._fleet = fleet
        self._tally = tally
        self._scribe = scribe
        self._members = tally.members
        self._replay_folder = replay_folder
        self._checkpoint = checkpoint
        self._launches = 0
        self._next_survey = 0.0
        self._said_waiting = False

    def start(self, actors: int) -> None:
        self._add("learner")
        shards = self._config.shards
        journals = [self._journal_of(i) for i in range(shards)]
        deal_chunks(self._replay_folder, journals, self._config.capacity)
        for i in range(shards):
            self._add("shard", i, inserts=(self._tally.totals["inserts"] + i) // shards)
        self.resize(actors)

    def start_evaluator(self) -> None:
        if self._config.eval_share and "evaluator" not in self._members:
            self._add("evaluator")

    def resize(self, actors: int) -> None:
        """Actors that are too many hand in their steps first."""
        self.wanted_actors = actors
        for member in self._tally.of_kind("actor"):
            member.finish = member.index >= actors
        for index in range(actors):
            if f"actor-{index}" not in self._members:
                self._add("actor", index)

    def exchange(self) -> None:
        for news in self._fleet.exchange(self._directive_for):
            member = self._members[news.name]
            match news:
                case Started():
                    member.forget_life()
                    member.pid, member.node, member.address = news.pid, news.node, news.address
                case Reported():
                    self._hear(member, news)
                case Lost():
                    self._revive(member, news)
        if self._tally.totals["updates"]:
            self.start_evaluator()  # no sooner, or its start would hold up the others'
        for member in self._tally.of_kind("actor"):
            if member.index >= self.wanted_actors and (member.done or member.pid is None):
                self._fleet.drop(self._members.pop(member.name).name)
        if time.monotonic() >= self._next_survey:
            self._next_survey = time.monotonic() + _SURVEY_SECONDS
            room = 1 if self._config.replay == "off" else self._fleet.actor_limit()
            self._tally.facts["actor_limit"] = room
            self._mention_slow_starts()

    def _add(self, kind: Kind, index: int = 0, inserts: int = 0) -> None:
        member = Member(Launch(kind, index).name, kind, index, inserts=inserts)
        self._members[member.name] = member
        self._launch(member)

    def _launch(self, member: Member) -> None:
        self._launches += 1
        journal = member.kind == "shard" and self._config.save_replay
        launch = Launch(
            member.kind,
            member.index,
            life=(self._tally.totals["steps"], self._launches),
            checkpoint=self._checkpoint if member.kind == "learner" else None,
            inserts=member.inserts,
            folder=self._journal_of(member.index) if journal else None,
        )
        self._fleet.start(launch)

    def _journal_of(self, shard: int) -> Path:
        return self._replay_folder / f"shard-{shard}"

    def _directive_for(self, name: str) -> Directive:
        member, totals = self._members[name], self._tally.totals
        shards = (self._members[f"shard-{i}"] for i in range(self._config.shards))
        return Directive(
            shards=tuple(shard.address for shard in shards),
            actors=self.wanted_actors,
            steps=totals["steps"],
            episodes=totals["episodes"],
            updates=totals["updates"],
            latest_score=self._tally.latest_score if member.kind == "evaluator" else None,
            counted=member.counters,
            finish=member.finish,
            settle=member.finish and self.settle,
        )

    def _hear(self, member: Member, news: Reported) -> None:
        growth = member.hear(news)
        if member.kind == "learner":  # not a sum: it goes back when the learner does
            self._tally.totals["updates"] = member.counters["updates"]
        else:
            self._tally.totals.update(growth)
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

    def _revive(self, member: Member, lost: Lost) -> None:
        settled = member.age > _SETTLED_SECONDS[lost.raised]
        member.failures = 1 if settled else member.failures + 1
        never_worked = lost.raised and not member.restarts and not member.rate
        if never_worked or member.failures >= _MAX_FAILURES[lost.raised]:
            times = f" {member.failures} times in a row" * (member.failures > 1)
            raise QfleetError(f"{member.name} failed{times}:\n{lost.cause}")
        cause = f"it raised an exception:\n{lost.cause}\n" if lost.raised else f"{lost.cause}. "
        self._scribe.event(f"Restarting {member.name}: {cause}{self._loss_of(member)}".strip())
        if "replay_size" in member.gauges:
            member.size_when_lost = int(member.gauges["replay_size"])
        member.restarts += 1
        self._tally.totals["restarts"] += 1
        member.forget_life()
        self._launch(member)

    def _loss_of(self, member: Member) -> str:
        if member.kind == "learner":
            kept = self._checkpoint.updates if self._checkpoint else 0
            lost = self._tally.totals["updates"] - kept
            self._tally.totals["updates"] = kept
            return f"It goes back {lost:,} updates, to its checkpoint."
        unsent = member.gauges.get("unsent")
        return f"About {unsent:,.0f} steps that it had not sent are lost." if unsent else ""

    def _mention_slow_starts(self) -> None:
        late = [
            member.name
            for member in self._members.values()
            if member.pid is None and member.silent_seconds > _SLOW_START_SECONDS
        ]
        unplaced = self._fleet.unplaced(late)
        if unplaced and not self._said_waiting:
            self._scribe.event(
                f"Waiting for the autoscaler, or for other jobs, to make room for {len(unplaced)} "
                f"of the roles, such as {unplaced[0]}."
            )
        self._said_waiting = bool(unplaced)
