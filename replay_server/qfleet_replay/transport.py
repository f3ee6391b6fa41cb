"""How messages travel: the two ends as shards and clients see them, and a way within a process."""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

from qfleet_replay.protocol import Message


class Port(Protocol):
    """A shard's end."""

    def receive(self) -> tuple[Hashable, Message] | None:
        """The next sender and message, without blocking. Bad bytes are a ValueError."""

    def send(self, client: Any, message: Message) -> None: ...

    def wait(self, seconds: float) -> None: ...

    def close(self) -> None: ...


class Links(Protocol):
    """A client's ends, one for each shard. Nothing blocks, and a message may be lost."""

    def connect(self, addresses: Sequence[Any]) -> list[int]:
        """Follow the shards to these addresses. Returns those that moved, came or went."""

    def send(self, shard: int, message: Message) -> None: ...

    def receive(self) -> tuple[int, Message] | None: ...

    def wait(self, seconds: float) -> None: ...

    def close(self) -> None: ...


class _Queue:
    def __init__(self) -> None:
        self.inbox: deque[Any] = deque()

    def receive(self) -> Any:
        return self.inbox.popleft() if self.inbox else None

    def wait(self, seconds: float) -> None:
        """Roles in one process take turns: nothing can arrive while one of them waits."""

    def close(self) -> None:
        pass


class LocalPort(_Queue):
    """It is its own address."""

    def send(self, client: tuple[LocalLinks, int], message: Message) -> None:
        links, shard = client
        links.inbox.append((shard, message))


class LocalLinks(_Queue):
    def __init__(self) -> None:
        super().__init__()
        self._ports: Sequence[LocalPort] = ()

    def connect(self, addresses: Sequence[LocalPort]) -> list[int]:
        moved = [i for i, port in enumerate(addresses) if port not in self._ports]
        self._ports = addresses
        return moved

    def send(self, shard: int, message: Message) -> None:
        self._ports[shard].inbox.append(((self, shard), message))
