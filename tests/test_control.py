"""The link between the driver and a role, on real sockets."""

import time

import numpy as np
import pytest
import zmq

from qfleet.fleet import control
from qfleet.fleet.base import Lost, Pulse, Started
from qfleet.fleet.scratch import scratch
from qfleet_core.errors import QfleetError
from qfleet_core.roles import Directive
from qfleet_replay import sockets


class Lossy:
    """A socket that loses a share of what it sends and of what it receives."""

    def __init__(self, socket, share):
        self._socket, self._share, self._rng = socket, share, np.random.default_rng(0)
        self.recv = socket.recv

    def send(self, *arguments, **options):
        if self._rng.random() >= self._share:
            self._socket.send(*arguments, **options)

    def poll(self, timeout):
        while self._socket.poll(timeout) and self._rng.random() < self._share:
            self._socket.recv()
        return self._socket.poll(timeout)


@pytest.fixture
def linked():
    """Gives the driver's end and a role's, on another node."""
    keys = sockets.Keys()
    with scratch(f"test-{time.time_ns()}") as folder, zmq.Context() as context:
        server = sockets.Server(folder, "here", "127.0.0.1", keys)
        downlinks = control.Downlinks(server)
        with sockets.connect(context, server.address, "there", keys, downlinks.open("a")) as socket:
            yield lambda loss=0: (downlinks, control.Uplink(Lossy(socket, loss)))
        server.close()


def exchange(downlinks, uplink):
    time.sleep(0.001)
    news = downlinks.receive()
    downlinks.answer(lambda name: control.Orders(Directive(steps=7), 0.1))
    uplink.poll()
    return news


def test_news_arrives_once_and_in_order_over_a_link_that_loses_messages(linked):
    downlinks, uplink = linked(loss=0.4)
    sent, heard = [Lost("a", str(i)) for i in range(60)], []
    for i, news in enumerate(sent):
        uplink.send(news)
        for _ in range(10_000):
            if i % 3 < 2 or uplink.answered:
                break
            uplink.pulse(Pulse("a", 0))
            heard += exchange(downlinks, uplink)
    assert [news for news in heard if not isinstance(news, Pulse)] == sent
    assert uplink.orders.directive.steps == 7


def test_a_roles_error_is_raised_in_the_driver(linked):
    downlinks, uplink = linked()
    uplink.send(QfleetError("a reward of nan"))
    with pytest.raises(QfleetError, match="a reward of nan"):
        for _ in range(10_000):
            exchange(downlinks, uplink)


def test_silence_counts_only_while_the_driver_listens(linked, monkeypatch):
    downlinks, uplink = linked()
    uplink.send(Started("a", 1, "there"))
    while not exchange(downlinks, uplink):
        pass
    now = time.monotonic()

    def silent_after(seconds):
        nonlocal now
        now += seconds
        monkeypatch.setattr(control.time, "monotonic", lambda: now)
        downlinks.receive()
        return downlinks.silent()

    assert silent_after(3600) == []
    (pulse,) = [silent_after(0.25) for _ in range(40)][-1]
    assert (pulse.name, pulse.stalled) == ("a", pytest.approx(10.5))
