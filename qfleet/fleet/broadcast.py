"""Weights from the learner to the actors, at a cost to the learner that the fleet does not raise.

The learner writes its node's weight file. Each other node fetches a copy through Ray's object
store, which spreads it from node to node. The more nodes there are, the less often each asks.
"""

import contextlib
import functools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ray

from qfleet.fleet.weight_file import Stamp, WeightFile, pack
from qfleet_core.roles import Weights

_REQUESTS_A_SECOND = 40  # that the learner answers, at most
_MIN_SECONDS = 0.1
_PATIENCE_SECONDS = 20


class Origin(NamedTuple):
    """Where weights come from."""

    namespace: str  # of the Ray actor named `learner`
    node: str
    nodes: int  # that play

    @property
    def period(self) -> float:
        return max(_MIN_SECONDS, self.nodes / _REQUESTS_A_SECOND)


class Broadcaster:
    def __init__(self, path: Path, launch: int) -> None:
        self._launch = launch
        self._written, self._served = WeightFile(path), WeightFile(path)
        self._number = 0
        self._stamp, self._stored_at = Stamp(), 0.0
        self._reference: Any = None

    def publish(self, weights: Weights) -> None:
        self._number += 1
        parts = pack(weights)
        self._written.write(Stamp(self._launch, self._number, sum(map(len, parts))), parts)

    def serve(self, newer_than: Stamp, period: float) -> tuple[Stamp, Any] | None:
        """Nodes that ask at about the same time get the same object, so they can share it."""
        due = time.monotonic() - self._stored_at > period / 2
        if due and (found := self._served.read(self._stamp)):
            self._stamp, self._reference = found[0], ray.put(found[1])
            self._stored_at = time.monotonic()
        return (self._stamp, self._reference) if self._stamp > newer_than else None


def relay(path: Path, node: str, origin_now: Callable[[], Origin | None]) -> None:
    """Keep this node's file fresh. Its roles all run this, and whichever comes first fetches."""
    file, turn = WeightFile(path), path.with_suffix(".fetched")
    while True:
        origin = origin_now()
        # The learner may be restarting or cut off, and this role may be leaving.
        with contextlib.suppress(ray.exceptions.RayError, ValueError, FileNotFoundError):
            if origin and origin.node != node and _take_turn(turn, origin.period):
                _fetch(file, origin)
        time.sleep(origin.period if origin and origin.node != node else 5 * _MIN_SECONDS)


def _take_turn(turn: Path, period: float) -> bool:
    if turn.exists() and 0 <= time.time() - turn.stat().st_mtime < period:
        return False
    turn.touch()
    return True


def _fetch(file: WeightFile, origin: Origin) -> None:
    call = _learner_in(origin.namespace).weights.remote(file.stamp(), origin.period)
    if answer := ray.get(call, timeout=_PATIENCE_SECONDS):
        stamp, reference = answer
        file.write(stamp, [ray.get(reference, timeout=_PATIENCE_SECONDS)])


@functools.lru_cache(1)
def _learner_in(namespace: str) -> Any:
    return ray.get_actor("learner", namespace)
