"""How a role is driven. It is the same on Ray and in one process, so no role knows where it is."""

import contextlib
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

AVERAGE = "average."


@dataclass(frozen=True)
class Weights:
    """A network's state in full precision. Its version is the update count."""

    version: int
    arrays: dict[str, np.ndarray]  # and with `average_updates`, each again under AVERAGE + name

    def newest(self) -> Weights:
        """Actors take these, because their changes from update to update explore."""
        arrays = {name: a for name, a in self.arrays.items() if not name.startswith(AVERAGE)}
        return Weights(self.version, arrays)

    def steadiest(self) -> Weights:
        return Weights(self.version, under(AVERAGE, self.arrays) or self.arrays)


def under(prefix: str, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)}


# The newest weights, as the same object for as long as they are the newest. None before the first.
WeightSource = Callable[[], Weights | None]


class RatioOrigin(NamedTuple):
    """The counts from which the replay ratio holds, if a resume has changed it."""

    inserts: int | None = None  # otherwise, from the end of the warm-up
    updates: int = 0
    samples: int = 0

    def samples_by(self, updates: int, batch_size: int) -> int:
        return self.samples + (updates - self.updates) * batch_size


@dataclass(frozen=True)
class Directive:
    """The coordinator's view of the run. A role goes on by the last one that it has had."""

    shards: tuple[Any, ...] = ()  # each shard's address, or None while it is down
    actors: int = 1  # that were asked for
    playing: int = 1  # those of them that have started
    rank: int = 0  # this actor's place among them
    steps: int = 0
    episodes: int = 0
    updates: int = 0
    ratio_origin: RatioOrigin = RatioOrigin()  # noqa: RUF009
    latest_score: float | None = None  # of the last few training episodes
    counted: dict[str, int] = field(default_factory=dict)  # this role's part of those totals
    finish: bool = False  # hand over what you hold, then report `done`
    settle: bool = False  # and before that, do the work that is still owed


@dataclass
class Report:
    counters: dict[str, int] = field(default_factory=dict)  # they only grow
    gauges: dict[str, float] = field(default_factory=dict)
    events: list[Any] = field(default_factory=list)  # each is reported once
    done: bool = False


class Timing(NamedTuple):
    """What a role may go by in choices that change what is learned."""

    clock: Callable[[], float]
    polls: bool  # it may ask whether the GPU or a simulator has finished, in place of waiting


REAL_TIME = Timing(time.monotonic, polls=True)
REPEATABLE = Timing(lambda: 0.0, polls=False)  # so that a seed gives the same weights


class Role(Protocol):
    def direct(self, directive: Directive) -> None: ...

    def step(self) -> str | None:
        """Do a little work without blocking, or name what there is to wait for."""

    def wait(self, seconds: float) -> None:
        """Sleep until there may be work, and no longer than this."""

    def report(self) -> Report: ...

    def close(self) -> None: ...


def seeds(run_seed: int | None, *path: int) -> np.random.Generator:
    """An independent random stream for each path under a run's seed."""
    return np.random.default_rng(np.random.SeedSequence(run_seed, spawn_key=path))


def seed_globals(seed: int) -> None:
    """Many environments draw from these generators, and not from their own."""
    random.seed(seed)
    np.random.seed(seed)


@contextlib.contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """For the user's own process, whose generators go on afterwards as if nothing had been."""
    pythons, numpys = random.getstate(), np.random.get_state()
    seed_globals(seed)
    try:
        yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
