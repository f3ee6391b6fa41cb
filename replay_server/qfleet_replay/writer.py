"""An actor's side of the replay."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from qfleet_core.data.transitions import Transitions
from qfleet_replay.protocol import Ack, Insert, Remind
from qfleet_replay.transport import Links

_REMIND_SECONDS = 2.0


class Writer:
    """Sends segments to the shards in turn, with one credit: each waits for the last one's Ack."""

    def __init__(self, links: Links, first_shard: int = 0) -> None:
        self._links = links
        self._live: list[int] = []
        self._ticket = first_shard
        self._owing: int | None = None  # the shard that has not acknowledged yet
        self._sent_at = self._remind_at = 0.0

    def connect(self, addresses: Sequence[Any]) -> None:
        if self._owing in self._links.connect(addresses):
            self._owing = None
        self._live = [shard for shard, address in enumerate(addresses) if address]

    def has_credit(self) -> bool:
        return self.delivered() and bool(self._live)

    def delivered(self) -> bool:
        while self._owing is not None and (received := self._links.receive()):
            if received == (self._owing, Ack(self._ticket)):
                self._owing = None
        if self._owing is not None and (now := time.monotonic()) > self._remind_at:
            self._links.send(self._owing, Remind(self._ticket))  # a broken link loses messages
            # Ever less often, because a large fleet's turns can be far apart.
            self._remind_at = now + min(15 * _REMIND_SECONDS, now - self._sent_at)
        return self._owing is None

    def send(
        self, segment: Transitions, priorities: np.ndarray | None, *, last: bool = False
    ) -> None:
        """A last segment needs no credit. It follows the one before, so its Ack covers both."""
        if not self._live:
            return
        self._ticket += 1
        if self._owing is None:
            self._owing = self._live[self._ticket % len(self._live)]
        self._links.send(self._owing, Insert(self._ticket, segment, priorities, last))
        self._sent_at = time.monotonic()
        self._remind_at = self._sent_at + _REMIND_SECONDS

    def wait(self, seconds: float) -> None:
        if self.delivered():
            time.sleep(min(seconds, 0.01))  # what we wait for is not the replay's to send
        else:
            self._links.wait(seconds)

    def close(self) -> None:
        self._links.close()
