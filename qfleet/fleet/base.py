"""What the coordinator needs of the place where roles run."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from qfleet_core.roles import Directive, Report
from qfleet_learner.checkpoint import Checkpoint

Kind = Literal["learner", "shard", "actor", "evaluator"]
# The counter that measures each kind's speed.
WORK = {"actor": "steps", "shard": "served", "learner": "updates", "evaluator": "eval_steps"}


@dataclass(frozen=True)
class Launch:
    kind: Kind
    index: int = 0
    life: tuple[int, ...] = ()  # differs at every start and restart, and with it the seeds
    checkpoint: Checkpoint | None = None  # the learner's
    inserts: int = 0  # a shard's count so far
    folder: Path | None = None  # a shard's journal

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
class Lost:
    name: str
    cause: str
    raised: bool = False  # an exception in its code, not a kill


News = Started | Reported | Lost


class Fleet(Protocol):
    def start(self, launch: Launch) -> None: ...

    def drop(self, name: str) -> None: ...

    def exchange(self, directive_for: Callable[[str], Directive]) -> list[News]:
        """Let the roles work for a moment. A role's QfleetError is raised here."""

    def actor_limit(self) -> int:
        """How many actors there can ever be room for."""

    def unplaced(self, names: list[str]) -> list[str]:
        """Those of these roles for which there is no room yet."""

    def close(self) -> None: ...
