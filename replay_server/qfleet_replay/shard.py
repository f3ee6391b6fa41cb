"""A replay shard: answers messages from one table."""

import math
import secrets
import time
from collections.abc import Hashable
from pathlib import Path

import numpy as np

from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.roles import Directive, Report
from qfleet_core.settings.config import Config
from qfleet_replay import protocol
from qfleet_replay.gate import Gate
from qfleet_replay.journal import Journal
from qfleet_replay.protocol import Ack, Drawn, Insert, Level, Release, Remind, Reprioritize, Sample
from qfleet_replay.table import Table
from qfleet_replay.transport import Port

_SAVE_PRIORITIES_SECONDS = 10
_WINDOW_SAMPLES = 8192  # what the learner may owe, over all shards: a few draws


class Shard:
    def __init__(
        self,
        config: Config,
        spec: Spec,
        port: Port,
        rng: np.random.Generator,
        *,
        folder: Path | None = None,
        inserts: int = 0,
        max_bytes: float = math.inf,
    ) -> None:
        """`inserts` is the count to go on from, and `folder` the journal's."""
        self._spec = spec
        self._port = port
        self._max_bytes = max_bytes
        alpha = config.alpha if config.replay == "prioritized" else 0.0
        self.table = Table(math.ceil(config.capacity / config.shards), alpha, rng)
        self._journal = Journal(folder, self.table, spec) if folder else None
        self._warnings = self._journal.damage if self._journal else []
        self._restored = len(self.table.store)
        self._saved_at = time.monotonic()
        self._epoch = secrets.randbits(62)
        self._inserts_before = inserts
        ratio = config.samples_per_insert
        self._gate = (
            Gate(math.inf, 0)
            if ratio == "off"
            else Gate(inserts, _WINDOW_SAMPLES / ratio / config.shards)
        )
        self._watch: tuple[Hashable, int] | None = None  # the learner, and the count it waits for
        self._counters = {"inserts": 0, "served": 0, "late_priorities": 0, "bad_messages": 0}
        self._finish = self._closed = False

    @property
    def _inserts(self) -> int:
        return self._inserts_before + self._counters["inserts"]

    @property
    def level(self) -> Level:
        return Level(self._inserts, len(self.table.store), self.table.mass, len(self._gate.queue))

    def direct(self, directive: Directive) -> None:
        self._finish = directive.finish
        if self._journal and time.monotonic() - self._saved_at > _SAVE_PRIORITIES_SECONDS:
            self._journal.save_priorities()
            self._saved_at = time.monotonic()

    def step(self) -> str | None:
        try:
            received = None if self._closed else self._port.receive()
            if received:
                self._handle(*received)
                return None
        except ValueError:
            self._counters["bad_messages"] += 1
            return None
        if self._finish and not self._closed:
            self._gate.set_limit(math.inf)  # what is still queued is kept too
            self._move_on()
            self.close()
        return "requests"

    def _handle(self, sender: Hashable, message: protocol.Message) -> None:
        match message:
            case Insert():
                protocol.check_insert(message, self._spec)
                self._gate.add(sender, message)
                self._move_on()
                if message.last:
                    self._port.send(sender, Ack(message.ticket))
            case Remind(ticket):
                if not self._gate.holds(sender):
                    self._port.send(sender, Ack(ticket))
            case Release(limit):
                if limit:
                    self._gate.set_limit(limit)
                self._watch = sender, limit
                self._move_on()
            case Sample(ticket, size) if 0 < size <= protocol.MAX_SAMPLE and self.table.mass:
                self._port.send(sender, self.level)
                self._port.send(sender, Drawn(ticket, self._epoch, *self.table.sample(size)))
                self._counters["served"] += size
            case Reprioritize(epoch, keys, priorities):
                protocol.check_priorities(priorities, len(keys))
                ours = epoch == self._epoch
                late = self.table.reprioritize(keys, priorities) if ours else len(keys)
                self._counters["late_priorities"] += late
            case _:
                raise ValueError("not a request that a shard can answer")

    def _move_on(self) -> None:
        """Store, acknowledge and tell the learner, as far as the gate allows."""
        for message in self._gate.admit(self._inserts):
            self._insert(message)
        for actor, ticket in self._gate.release():
            self._port.send(actor, Ack(ticket))
        if self._watch and self._inserts >= self._watch[1]:
            self._port.send(self._watch[0], self.level)
            self._watch = None

    def _insert(self, message: Insert) -> None:
        self.table.insert(message.segment, message.priorities)
        self._counters["inserts"] += len(message.segment)
        if self._journal:
            self._journal.append(message)
        if self.table.nbytes > self._max_bytes:
            raise QfleetError(
                f"A replay shard holds {len(self.table.store):,} transitions in "
                f"{self.table.nbytes / 1e9:.1f} GB, all the memory it may use. Lower the capacity."
            )

    def wait(self, seconds: float) -> None:
        if self._closed:
            time.sleep(seconds)
        else:
            self._port.wait(seconds)

    def report(self) -> Report:
        gauges = {"replay_size": float(len(self.table.store)), "replay_bytes": self.table.nbytes}
        gauges["restored"] = self._restored
        warnings, self._warnings = self._warnings, []
        return Report(dict(self._counters), gauges, warnings, self._closed)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._port.close()
            if self._journal:
                self._journal.close()
