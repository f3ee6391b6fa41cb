"""Weights from the learner to the actors, through Ray's object store."""

from dataclasses import dataclass
from typing import Any

import ray

from qfleet_core.roles import Weights


@dataclass
class _Subscriber:
    handle: Any
    sent: Any = None  # the weights it was last offered
    receipt: Any = None


class Broadcaster:
    """Ray brings the weights to a node, once, before it calls `offer` there, so no actor stalls.

    Each subscriber has at most one offer under way; a slow one skips versions.
    """

    def __init__(self) -> None:
        self._subscribers: dict[str, _Subscriber] = {}
        self._latest: Any = None

    def subscribe(self, name: str, handle: Any | None) -> None:
        self._subscribers.pop(name, None)
        if handle is not None:
            self._subscribers[name] = _Subscriber(handle)
            self.catch_up()

    def publish(self, weights: Weights) -> None:
        self._latest = ray.put(weights)
        self.catch_up()

    def catch_up(self) -> None:
        behind = [s for s in self._subscribers.values() if s.sent is not self._latest]
        receipts = [s.receipt for s in behind if s.receipt is not None]
        pending = (
            set(ray.wait(receipts, num_returns=len(receipts), timeout=0)[1]) if receipts else ()
        )
        for subscriber in behind:
            if subscriber.receipt not in pending:
                subscriber.sent = self._latest
                subscriber.receipt = subscriber.handle.offer.remote(self._latest)
