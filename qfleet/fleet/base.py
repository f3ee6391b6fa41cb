"""What the coordinator needs of the place where roles run."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from qfleet.planning.hardware import Hardware
from qfleet_core.roles import Directive, Report
from qfleet_learner.checkpoint import Checkpoint

Kind = Literal["learner", "shard", "actor", "evaluator"]
# The counter that measures each kind's speed.
WORK = {"actor": "steps", "shard": "served", "learner": "updates", "evaluator": "eval_steps"}

STALL_SECONDS = 5.0  # without progress, after which a role is named
START_SECONDS = 120.0  # that loading libraries and compiling may take, whatever the hang_timeout


@dataclass(frozen=True)
class Restart:
    count: int
    cause: str  # in one line
    message: str  # in full, with the cost


@dataclass(frozen=True)
class Launch:
    kind: Kind
    index: int = 0
    life: tuple[int, ...] = ()  # differs at every start and restart, and with it the seeds
    checkpoint: Checkpoint | None = None  # the learner's
    inserts: int = 0  # a shard's count so far
    folder: Path | None = None  # a shard's journal
    restart: Restart | None = None

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.index}" if self.kind in ("actor", "shard") else self.kind


@dataclass(frozen=True)
class Started:
    name: str
    pid: int
    node: str
    address: Any = None  # a shard's


@dataclass(frozen=True)
class Reported:
    name: str
    report: Report
    seconds: float  # since it started
    waits: dict[str, float] = field(default_factory=dict)  # seconds of those, by reason


@dataclass(frozen=True)
class Pulse:
    """In place of a report that is late."""

    name: str
    stalled: float  # seconds since its last progress
    where: str | None = None  # in its code, if it can still say


@dataclass(frozen=True)
class Lost:
    name: str
    cause: str
    how: Literal["died", "raised", "hung"] = "died"


News = Started | Reported | Pulse | Lost


@dataclass(frozen=True)
class Room:
    hardware: Hardware  # as it is now
    unplaced: tuple[Launch, ...] = ()  # the roles that wait for a node
    at_its_limit: bool = False  # the autoscaler says that it cannot meet every request


class Fleet(Protocol):
    def start(self, launch: Launch) -> None: ...

    def drop(self, name: str, reason: str, failed: bool = False) -> None: ...

    def exchange(self, directive_for: Callable[[str], Directive]) -> list[News]:
        """Let the roles work for a moment. A role's QfleetError is raised here."""

    def hurry(self, names: Collection[str]) -> None:
        """These roles get their directives in the next exchange, and not in their turn."""

    def room(self) -> Room: ...

    def best_placed(self, actors: list[str]) -> list[str]:
        """Sorted so that dropping from the end frees whole nodes."""

    def close(self) -> None: ...
