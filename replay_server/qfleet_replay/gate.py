"""How a shard holds actors back for the learner."""

import math
from collections import deque
from collections.abc import Hashable, Iterator

from qfleet_replay.protocol import Insert


class Gate:
    """A segment is queued, then stored, then acknowledged, all by the shard's count of inserts.

    The learner sets the `limit` below which segments are acknowledged, and they are stored up to a
    `window` beyond it. So the learner is never more than a window behind, however large the fleet,
    and the queue holds at most each actor's one credit and its last segment.
    """

    def __init__(self, limit: float, window: float) -> None:
        self._limit = limit
        self._window = window
        self.queue: deque[tuple[Hashable, Insert]] = deque()
        self._stored: deque[tuple[int, Hashable, int]] = deque()  # inserts, actor, ticket
        self._owed: dict[Hashable, int] = {}  # actor -> the ticket that it waits for

    def set_limit(self, limit: float) -> None:
        """An infinite limit opens the gate for good."""
        if self._limit < math.inf:
            self._limit = limit

    def holds(self, actor: Hashable) -> bool:
        return actor in self._owed

    def add(self, actor: Hashable, message: Insert) -> None:
        self.queue.append((actor, message))
        if message.last:
            self._owed.pop(actor, None)
        else:
            self._owed[actor] = message.ticket

    def admit(self, inserts: int) -> Iterator[Insert]:
        """The segments to store now, in a shard that has had this many inserts."""
        while self.queue and inserts < self._limit + self._window:
            actor, message = self.queue.popleft()
            inserts += len(message.segment)
            self._stored.append((inserts, actor, message.ticket))
            yield message

    def release(self) -> Iterator[tuple[Hashable, int]]:
        """The actors and tickets to acknowledge now."""
        while self._stored and self._stored[0][0] < self._limit:
            _, actor, ticket = self._stored.popleft()
            if self._owed.get(actor) == ticket:
                yield actor, self._owed.pop(actor)
