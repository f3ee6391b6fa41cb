"""The learner's side of the replay: draws that span the shards, ordered ahead of their use."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qfleet_replay.draw import Draw
from qfleet_replay.protocol import Drawn, Level, Release, Reprioritize, Sample
from qfleet_replay.transport import Links

_REPEAT_SECONDS = 2.0  # a broken link loses messages
_ORDER_SECONDS = 10.0


@dataclass
class _Order:
    places: dict[int, np.ndarray]
    shares: np.ndarray
    size: int
    parts: dict[int, Drawn] = field(default_factory=dict)
    placed_at: float = field(default_factory=time.monotonic)


class Reader:
    def __init__(self, links: Links, shards: int, rng: np.random.Generator) -> None:
        self._links = links
        self._rng = rng
        self._levels = [Level(0, 0, 0.0)] * shards
        self._unheard = set(range(shards))
        self._released: dict[int, tuple[int, float]] = {}  # shard -> limit, when
        self._orders: dict[int, _Order] = {}
        self._ticket = 0

    @property
    def complete(self) -> bool:
        """Whether every shard is up and its level known."""
        return not self._unheard

    @property
    def inserts(self) -> int:
        return sum(level.inserts for level in self._levels)

    @property
    def size(self) -> int:
        return sum(level.size for level in self._levels)

    @property
    def queued(self) -> bool:
        """Whether the shards hold segments that wait for a release."""
        return any(level.queued for level in self._levels)

    @property
    def on_order(self) -> int:
        return sum(order.size for order in self._orders.values())

    def connect(self, addresses: Sequence[Any]) -> None:
        for shard in self._links.connect(addresses):
            self._orders = {t: o for t, o in self._orders.items() if shard not in o.places}
            self._forget(shard)

    def refresh(self) -> None:
        """Ask every shard for its level anew."""
        for shard in range(len(self._levels)):
            self._forget(shard)

    def _forget(self, shard: int) -> None:
        self._unheard.add(shard)
        self._released.pop(shard, None)

    def poll(self) -> None:
        """Take in what the shards have sent."""
        for shard in self._unheard:
            self._release(shard, 0)
        while received := self._links.receive():
            shard, message = received
            if isinstance(message, Level):
                self._levels[shard] = message
                self._unheard.discard(shard)
            elif isinstance(message, Drawn) and message.ticket in self._orders:
                self._orders[message.ticket].parts[shard] = message

    def release(self, inserts: float = 1) -> None:
        """Let the actors go on, and ask to hear when about this many more inserts have come."""
        share = max(1, math.ceil(inserts / len(self._levels)))
        for shard, level in enumerate(self._levels):
            if shard not in self._unheard:
                self._release(shard, level.inserts + (1 if level.queued else share))

    def _release(self, shard: int, limit: int) -> None:
        last, when = self._released.get(shard, (None, 0.0))
        if limit != last or time.monotonic() - when > _REPEAT_SECONDS:
            self._links.send(shard, Release(limit))
            self._released[shard] = (limit, time.monotonic())

    def order(self, size: int) -> None:
        """Each place in the draw picks a shard by its last known mass."""
        bounds = np.cumsum([level.mass for level in self._levels])
        sources = bounds.searchsorted(self._rng.random(size) * bounds[-1], side="right")
        places = {i: at for i in range(len(bounds)) if len(at := (sources == i).nonzero()[0])}
        shares = np.array([level.mass for level in self._levels]) / bounds[-1]
        self._ticket += 1
        self._orders[self._ticket] = _Order(places, shares, size)
        for shard, at in places.items():
            self._links.send(shard, Sample(self._ticket, len(at)))

    def collect(self) -> Draw | None:
        """The oldest order, if all of it has come."""
        for ticket, order in self._orders.items():
            if len(order.parts) == len(order.places):
                del self._orders[ticket]
                return Draw(order.parts, order.places, order.shares)
            if time.monotonic() - order.placed_at > _ORDER_SECONDS:
                # Order no more until the shards answer, or requests would pile up on a paused one.
                self._orders.clear()
                self.refresh()
            break
        return None

    def reprioritize(self, draw: Draw, priorities: np.ndarray) -> None:
        for shard, part in draw.parts.items():
            message = Reprioritize(part.epoch, part.keys, priorities[draw.places[shard]])
            self._links.send(shard, message)

    def wait(self, seconds: float) -> None:
        self._links.wait(seconds)

    def close(self) -> None:
        self._links.close()
