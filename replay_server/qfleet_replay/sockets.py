"""The transport over ZeroMQ.

On a shard's own node, clients use an ipc socket in a folder that only the user can enter. Between
nodes, CURVE encrypts the traffic, and a ZAP handler lets in only the run's own key.
"""

import contextlib
import resource
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import zmq
from zmq.auth.thread import ThreadAuthenticator

from qfleet_core.settings.config import MAX_ACTORS
from qfleet_replay import protocol
from qfleet_replay.protocol import Message

_QUEUED_MESSAGES = 256  # credits bound the queues; this is only for a peer that has gone
_HEARTBEAT_MS = 5000


@dataclass(frozen=True)
class Address:
    node: str
    ipc: str
    tcp: str | None


@dataclass(frozen=True)
class Keys:
    """Pairs of a public and a secret key, made for one run and never written down."""

    server: tuple[bytes, bytes] = field(default_factory=zmq.curve_keypair, repr=False)
    client: tuple[bytes, bytes] = field(default_factory=zmq.curve_keypair, repr=False)

    def callback(self, domain: str, key: bytes) -> bool:
        """pyzmq's authenticator asks this about each client."""
        return secrets.compare_digest(key, self.client[0])


def allow_many_sockets() -> None:
    """Each client takes a file descriptor, and the usual limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 16 * MAX_ACTORS)), hard))


class Server:
    """A ROUTER that listens in `folder`, and also on `host` for clients that have the keys."""

    def __init__(
        self, folder: Path, node: str, host: str | None, keys: Keys | None, max_bytes: int = -1
    ) -> None:
        allow_many_sockets()
        self._context = zmq.Context()
        self.socket = _socket(self._context, zmq.ROUTER)
        self.socket.router_handover = True
        self.socket.backlog = MAX_ACTORS
        self.socket.maxmsgsize = max_bytes
        self._path = folder / secrets.token_hex(4)
        self.socket.bind(f"ipc://{self._path}")
        self._authenticator = tcp = None
        if host:
            assert keys, "a socket that other machines can reach is never open to all"
            self._authenticator = ThreadAuthenticator(self._context)
            self._authenticator.start()
            self._authenticator.configure_curve_callback(credentials_provider=keys)
            # Security options hold for the binds that follow them.
            self.socket.curve_publickey, self.socket.curve_secretkey = keys.server
            self.socket.curve_server = True
            self.socket.ipv6 = ":" in host
            self.socket.bind(f"tcp://[{host}]:*" if ":" in host else f"tcp://{host}:*")
            tcp = self.socket.getsockopt_string(zmq.LAST_ENDPOINT)
        self.address = Address(node, f"ipc://{self._path}", tcp)

    def close(self) -> None:
        if self._authenticator:
            self._authenticator.stop()
        self._context.destroy()
        self._path.unlink(missing_ok=True)


def connect(
    context: zmq.Context, address: Address, node: str, keys: Keys | None, name: bytes
) -> zmq.Socket:
    """A DEALER. The server still knows it by its name after a broken connection."""
    socket = _socket(context, zmq.DEALER)
    socket.routing_id = name
    if address.node == node:
        socket.connect(address.ipc)
    else:
        assert keys and address.tcp
        socket.curve_serverkey = keys.server[0]
        socket.curve_publickey, socket.curve_secretkey = keys.client
        # Notice a peer that vanished without closing the connection.
        socket.heartbeat_ivl, socket.heartbeat_timeout = _HEARTBEAT_MS, 6 * _HEARTBEAT_MS
        socket.ipv6 = "[" in address.tcp
        socket.connect(address.tcp)
    return socket


class SocketPort(Server):
    def __init__(
        self,
        folder: Path,
        node: str = "",
        host: str | None = None,
        keys: Keys | None = None,
        max_bytes: int = protocol.MAX_MESSAGE_BYTES,
    ) -> None:
        # Larger messages up to twice this are read and counted; past that the sender is cut off.
        super().__init__(folder, node, host, keys, 2 * max_bytes)
        self._max_bytes = max_bytes

    def receive(self) -> tuple[bytes, Message] | None:
        try:
            sender, *parts = self.socket.recv_multipart(zmq.NOBLOCK)
        except zmq.Again:
            return None
        if sum(map(len, parts)) > self._max_bytes:
            raise protocol.Malformed("too large")
        return sender, protocol.unpack(parts)

    def send(self, client: bytes, message: Message) -> None:
        self.socket.send_multipart([client, *protocol.pack(message)], copy=False)

    def wait(self, seconds: float) -> None:
        self.socket.poll(round(seconds * 1000))


class SocketLinks:
    def __init__(self, node: str = "", keys: Keys | None = None) -> None:
        self._node = node
        self._keys = keys
        self._context = zmq.Context()
        self._poller = zmq.Poller()
        self._addresses: dict[int, Address | None] = {}
        self._sockets: dict[int, zmq.Socket] = {}

    def connect(self, addresses: Sequence[Address | None]) -> list[int]:
        moved = [i for i, address in enumerate(addresses) if address != self._addresses.get(i)]
        for shard in moved:
            if old := self._sockets.pop(shard, None):
                self._poller.unregister(old)
                old.close()
            self._addresses[shard] = address = addresses[shard]
            if address:
                name = secrets.token_hex(8).encode()
                self._sockets[shard] = connect(self._context, address, self._node, self._keys, name)
                self._poller.register(self._sockets[shard], zmq.POLLIN)
        return moved

    def send(self, shard: int, message: Message) -> None:
        if socket := self._sockets.get(shard):
            with contextlib.suppress(zmq.Again):
                socket.send_multipart(protocol.pack(message), zmq.NOBLOCK, copy=False)

    def receive(self) -> tuple[int, Message] | None:
        for shard, socket in self._sockets.items():
            try:
                header = socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                continue
            return shard, protocol.unpack([header, socket.recv(copy=False).buffer.toreadonly()])
        return None

    def wait(self, seconds: float) -> None:
        self._poller.poll(round(seconds * 1000))

    def close(self) -> None:
        self._context.destroy()


def _socket(context: zmq.Context, kind: int) -> zmq.Socket:
    socket = context.socket(kind)
    socket.linger = 0
    socket.hwm = _QUEUED_MESSAGES
    return socket
