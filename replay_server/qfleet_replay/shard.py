"""A replay shard: answers messages from one table, and holds actors back for the learner."""

import math
import secrets
import time
from collections.abc import Hashable
from pathlib import Path

import numpy as np

from qfleet_core.config import Config
from qfleet_core.errors import QfleetError
from qfleet_core.roles import Directive, Report
from qfleet_core.spec import Spec
from qfleet_replay import protocol
from qfleet_replay.journal import Journal
from qfleet_replay.protocol import Ack, Drawn, Insert, Level, Release, Remind, Reprioritize, Sample
from qfleet_replay.table import Table
from qfleet_replay.transport import Port

_SAVE_PRIORITIES_SECONDS = 10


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
        self._saved_at = time.monotonic()
        self._epoch = secrets.randbits(62)
        self._inserts_before = inserts
        self._paced = config.samples_per_insert != "off"
        self._held: dict[Hashable, tuple[int, int]] = {}  # actor -> insert count, ticket
        self._watcher: Hashable | None = None
        self._counters = {"inserts": 0, "served": 0, "late_priorities": 0, "bad_messages": 0}
        self._finish = self._closed = False

    @property
    def level(self) -> Level:
        inserts = self._inserts_before + self._counters["inserts"]
        return Level(inserts, len(self.table.store), self.table.mass)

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
        if self._finish:
            self.close()
        return "requests"

    def _handle(self, sender: Hashable, message: protocol.Message) -> None:
        match message:
            case Insert():
                self._insert(sender, message)
            case Remind(ticket):
                if sender not in self._held:
                    self._port.send(sender, Ack(ticket))
            case Release(inserts):
                self._release(sender, inserts)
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

    def _insert(self, actor: Hashable, message: Insert) -> None:
        protocol.check_insert(message, self._spec)
        self.table.insert(message.segment, message.priorities)
        self._counters["inserts"] += len(message.segment)
        if self._journal:
            self._journal.append(message)
        if self.table.nbytes > self._max_bytes:
            raise QfleetError(
                f"A replay shard holds {len(self.table.store):,} transitions in "
                f"{self.table.nbytes / 1e9:.1f} GB, all the memory it may use. Lower the capacity."
            )
        if self._paced and not message.last:
            self._held[actor] = (self.level.inserts, message.ticket)
        else:
            self._held.pop(actor, None)
            self._port.send(actor, Ack(message.ticket))
        self._tell_watcher()

    def _release(self, learner: Hashable, inserts: int) -> None:
        for actor, (count, ticket) in list(self._held.items()):
            if count <= inserts:
                del self._held[actor]
                self._port.send(actor, Ack(ticket))
        self._watcher = learner
        if self.level.inserts != inserts:
            self._tell_watcher()

    def _tell_watcher(self) -> None:
        if self._watcher is not None:
            self._port.send(self._watcher, self.level)
            self._watcher = None

    def wait(self, seconds: float) -> None:
        if self._closed:
            time.sleep(seconds)
        else:
            self._port.wait(seconds)

    def report(self) -> Report:
        gauges = {"replay_size": float(len(self.table.store)), "replay_bytes": self.table.nbytes}
        warnings, self._warnings = self._warnings, []
        return Report(dict(self._counters), gauges, warnings, self._closed)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._port.close()
            if self._journal:
                self._journal.close()
