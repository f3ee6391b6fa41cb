"""The link between the driver and each role: news up, directives down. No role waits on it.

News is numbered, and sent again if it was lost. A role makes its next report only when the last one
has been answered, so nothing piles up while the driver is away. Messages are pickled: the sockets
let in only this user's processes and those that have the run's keys.
"""

import contextlib
import math
import pickle
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import zmq

from qfleet.fleet.base import START_SECONDS, News, Pulse, Started
from qfleet_core.errors import QfleetError
from qfleet_core.roles import Directive
from qfleet_replay import sockets

MIN_INTERVAL = 0.1
_CHECK_SECONDS = 0.5


class Orders(NamedTuple):
    directive: Directive
    interval: float  # seconds between reports
    origin: Any = None  # of the weights


def report_interval(actors: int) -> float:
    """So the driver's work grows with the square root of the fleet."""
    return max(MIN_INTERVAL, math.sqrt(actors) / 8)


def _pulse_interval(interval: float) -> float:
    return max(0.5, 1.5 * interval)


class Uplink:
    """A role's end. Its own thread and its watchdog share it."""

    def __init__(self, socket: zmq.Socket) -> None:
        self.orders: Orders | None = None
        self._socket = socket
        self._lock = threading.Lock()
        self._unanswered: deque[tuple[int, News | QfleetError]] = deque()
        self._number = 0
        self._sent_at = self._answered_at = time.monotonic()

    @property
    def answered(self) -> bool:
        return not self._unanswered

    def send(self, news: News | QfleetError) -> None:
        with self._lock:
            self._number += 1
            self._unanswered.append((self._number, news))
            self._transmit(self._unanswered[-1])

    def pulse_is_due(self) -> bool:
        now, usual = time.monotonic(), _pulse_interval(self.orders.interval if self.orders else 0)
        return now - self._sent_at > max(usual, min(30, (now - self._answered_at) / 4))

    def pulse(self, pulse: Pulse) -> None:
        """It carries the last number, by which the driver sees whether it has missed any news."""
        with self._lock:
            self._transmit((self._number, pulse))

    def poll(self) -> None:
        with self._lock:
            while self._socket.poll(0):
                heard, missed, self.orders = pickle.loads(self._socket.recv())
                self._answered_at = time.monotonic()
                while self._unanswered and self._unanswered[0][0] <= heard:
                    self._unanswered.popleft()
                for message in self._unanswered if missed else ():
                    self._transmit(message)

    def _transmit(self, message: tuple[int, News | QfleetError]) -> None:
        self._sent_at = time.monotonic()
        with contextlib.suppress(zmq.Again):
            self._socket.send(pickle.dumps(message, 5), zmq.NOBLOCK, copy=False)


@dataclass
class _Line:
    name: str
    heard_at: float
    heard: int = 0
    missed: bool = False
    started: bool = False
    interval: float = 0.0


class Downlinks:
    """The driver's ends, one for each life of a role."""

    def __init__(self, server: sockets.Server) -> None:
        self._socket = server.socket
        self._lines: dict[bytes, _Line] = {}
        self._to_answer: set[bytes] = set()
        # Silence counts only while the driver listens: its own pauses are no role's fault.
        self._listened = self._checked_at = 0.0
        self._received_at = time.monotonic()

    def open(self, name: str) -> bytes:
        """Returns the name for the role's socket."""
        key = secrets.token_hex(8).encode()
        self._lines[key] = _Line(name, self._listened)
        return key

    def close(self, key: bytes) -> None:
        self._lines.pop(key, None)
        self._to_answer.discard(key)

    def hurry(self, keys: Iterable[bytes]) -> None:
        """Send these their orders without waiting for their next report."""
        self._to_answer.update(key for key in keys if key in self._lines)

    def answer(self, orders_for: Callable[[str], Orders]) -> None:
        for key in self._to_answer:
            line = self._lines[key]
            orders = orders_for(line.name)
            self._socket.send(key, zmq.SNDMORE)
            self._socket.send(pickle.dumps((line.heard, line.missed, orders), 5))
            line.missed, line.interval = False, orders.interval
        self._to_answer.clear()

    def receive(self) -> list[News]:
        """A role's QfleetError is raised here."""
        now = time.monotonic()
        self._listened += min(_CHECK_SECONDS, now - self._received_at)
        self._received_at = now
        found = []
        while self._socket.poll(0):
            key, data = self._socket.recv(), self._socket.recv(copy=False)
            if line := self._lines.get(key):
                self._to_answer.add(key)
                found += self._hear(line, *pickle.loads(data.buffer))
        return found

    def _hear(self, line: _Line, number: int, news: News | QfleetError) -> list[News]:
        line.heard_at = self._listened
        if isinstance(news, Pulse):
            line.missed = number > line.heard
            return [news]
        if number != line.heard + 1:
            return []
        if isinstance(news, QfleetError):
            raise news
        line.heard, line.started = number, line.started or isinstance(news, Started)
        return [news]

    def silent(self) -> list[Pulse]:
        """Stands in for the pulses that are overdue, a few times a second."""
        if self._listened - self._checked_at < _CHECK_SECONDS / 2:
            return []
        self._checked_at = now = self._listened
        return [
            # Loading a library can keep a role's watchdog from running.
            Pulse(line.name, seconds if line.started or seconds > START_SECONDS else 0.0)
            for line in self._lines.values()
            if (seconds := now - line.heard_at) > _pulse_interval(line.interval) + _CHECK_SECONDS
        ]
