"""A shard behind real sockets on this machine."""

import socket
import tempfile
import time
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zmq

from probes import make_shard, numbers, numbers_in
from qfleet_replay import protocol
from qfleet_replay.protocol import Ack, Drawn, Insert, Level, Release, Remind, Reprioritize, Sample
from qfleet_replay.sockets import Keys, SocketLinks, SocketPort
from qfleet_replay.writer import Writer

KEYS = Keys()


@pytest.fixture
def port():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        port = SocketPort(Path(folder), "here", "127.0.0.1", KEYS)
        yield port
        port.close()


@pytest.fixture
def stranger():
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.linger = 0
        yield dealer


def serve_until(shard, condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        if shard.step():
            shard.wait(0.005)
    return result


def ask(shard, address, message, node="here", answers=1):
    links = SocketLinks(node, KEYS)
    links.connect([address])
    links.send(0, message)
    received = [serve_until(shard, links.receive)[1] for _ in range(answers)]
    links.close()
    return received[-1]


@pytest.mark.parametrize("node", ["here", "elsewhere"])
def test_segments_go_in_and_come_out(port, node):
    shard = make_shard(port)
    assert ask(shard, port.address, Insert(7, numbers(0, 5), None, False), node) == Ack(7)
    drawn = ask(shard, port.address, Sample(1, 200), node, answers=2)
    assert set(numbers_in(drawn.transitions)) == set(range(5))


@pytest.mark.parametrize("knows_the_servers_key", [False, True])
def test_a_client_without_the_key_can_neither_write_nor_read(port, stranger, knows_the_servers_key):
    shard = make_shard(port)
    shard.table.insert(numbers(0, 5), None)
    if knows_the_servers_key:
        stranger.curve_serverkey = KEYS.server[0]
        stranger.curve_publickey, stranger.curve_secretkey = zmq.curve_keypair()
    stranger.connect(port.address.tcp)
    for message in (Insert(1, numbers(5, 5), None, True), Sample(1, 5)):
        stranger.send_multipart(protocol.pack(message))
    assert ask(shard, port.address, Release(0), "elsewhere").size == 5
    assert not serve_until(shard, lambda: stranger.poll(0), seconds=0.5)
    assert set(shard.report().counters.values()) == {0}


def test_keys_do_not_show_in_logs():
    assert repr(KEYS) == "Keys()"


def test_a_node_may_have_an_ipv6_address():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        port = SocketPort(Path(folder), "here", "::1", KEYS)
        insert = Insert(7, numbers(0, 5), None, False)
        assert ask(make_shard(port), port.address, insert, "elsewhere") == Ack(7)
        port.close()


def test_bad_messages_are_dropped_and_counted(port, stranger, monkeypatch):
    monkeypatch.setattr(port, "_max_bytes", 10_000)
    shard, segment = make_shard(port), numbers(0, 5)
    shard.table.insert(segment, None)
    bad = [
        [b"\x80\x04 not msgpack", b""],
        [b""],
        [msgpack.packb(["Sample", "one", 2]), b""],
        [msgpack.packb(["Table", 1]), b""],
        [protocol.pack(Insert(1, segment, None, True))[0], b"short"],
        protocol.pack(Insert(1, numbers(0, 2000), None, True)),
        protocol.pack(Insert(1, segment, np.full(5, np.nan), True)),
        protocol.pack(Insert(1, segment, np.ones(4), True)),
        protocol.pack(Sample(1, 10**9)),
        protocol.pack(Reprioritize(0, np.arange(3), np.ones(2))),
        protocol.pack(Ack(1)),
    ]
    stranger.connect(port.address.ipc)
    for parts in (*bad, protocol.pack(Release(0))):
        stranger.send_multipart(parts)
    assert serve_until(shard, lambda: stranger.poll(0))
    assert protocol.unpack(stranger.recv_multipart()) == Level(0, 5, 5.0)
    assert shard.report().counters["bad_messages"] == len(bad)


def test_a_shard_survives_fuzzed_messages(port, stranger):
    shard, rng, segment = make_shard(port), np.random.default_rng(0), numbers(0, 4)
    messages = [
        *(Insert(1, segment, np.ones(4), False), Remind(1), Release(300), Sample(1, 4)),
        Reprioritize(shard._epoch, np.arange(4), np.ones(4)),
        Drawn(1, 1, segment, np.arange(4), np.ones(4)),
    ]
    stranger.connect(port.address.ipc)
    for _ in range(3000):
        parts = [bytearray(part) for part in protocol.pack(messages[rng.integers(len(messages))])]
        victim = parts[int(bool(parts[1]) and rng.random() < 0.3)]
        at = rng.integers(len(victim))
        victim[at : at + rng.integers(3)] = rng.bytes(rng.integers(3))
        stranger.send_multipart(parts)
        shard.wait(5)
        assert shard.step() is None
    assert shard.report().counters["bad_messages"] > 1500
    assert np.isfinite(ask(shard, port.address, Sample(1, 100), answers=2).probabilities).all()


def test_an_actor_gets_its_credit_back_when_the_ack_was_lost(port, monkeypatch):
    monkeypatch.setattr("qfleet_replay.writer._REMIND_SECONDS", 0.05)
    shard, links = make_shard(port, samples_per_insert=1), SocketLinks("here")
    writer = Writer(links)
    writer.connect([port.address])
    writer.send(numbers(0, 3), None)
    assert not serve_until(shard, writer.has_credit, seconds=0.3)  # held for the learner
    links.send(0, Release(4))
    assert serve_until(shard, links.receive) == (0, Ack(1))
    assert serve_until(shard, writer.has_credit)
    writer.close()
