"""The product's own roles on real sockets, without Ray, so that one can be timed alone."""

import contextlib
import itertools
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from qfleet.planning import hardware
from qfleet.planning.plan import Plan, make_plan
from qfleet_actors.envs.base import Outcome
from qfleet_actors.envs.catalog import make_env
from qfleet_actors.nstep_buffer import NStepBuffer
from qfleet_core.data.spec import Spec
from qfleet_core.data.transitions import Transitions
from qfleet_core.roles import Role
from qfleet_core.settings.config import Config
from qfleet_replay.shard import Shard
from qfleet_replay.sockets import Address, SocketLinks, SocketPort
from qfleet_replay.writer import Writer

GAMES = (
    *("pong", "breakout", "seaquest", "space_invaders", "qbert", "ms_pacman"),
    *("enduro", "beam_rider", "boxing", "asterix", "frostbite", "hero"),
)
PROCESSES = multiprocessing.get_context("spawn")
_SEGMENT_STEPS = 64  # as an Atari actor cuts them
_BUFFERS = 8


def apex(game: str, **settings: Any) -> Plan:
    """The Nature network with prioritised 3-step transitions and no ratio."""
    config = Config(**{"env": game, "preset": "apex", "seed": 0, "capacity": 200_000} | settings)
    return make_plan(config, hardware.this_machine())


def work(role: Role) -> None:
    if role.step():
        role.wait(0.02)


@dataclass
class ShardProcess:
    pid: int
    address: Address
    _pipe: Connection

    def counters(self) -> dict[str, int]:
        self._pipe.send(None)
        counters: dict[str, int] = self._pipe.recv()
        return counters


def _serve(config: Config, spec: Spec, folder: Path, seed: int, pipe: Connection) -> None:
    port = SocketPort(folder)
    journal = folder / f"shard-{seed}" if config.save_replay else None
    shard = Shard(config, spec, port, np.random.default_rng(seed), folder=journal)
    pipe.send(port.address)
    while True:
        until = time.monotonic() + 0.1
        while time.monotonic() < until:
            work(shard)
        if pipe.poll():
            pipe.recv()
            pipe.send(shard.report().counters)


@contextlib.contextmanager
def shards(plan: Plan) -> Iterator[list[ShardProcess]]:
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        started = []
        for seed in range(plan.config.shards):
            ours, theirs = PROCESSES.Pipe()
            arguments = (plan.config, plan.spec, Path(folder), seed, theirs)
            process = PROCESSES.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
            started.append((process, ours))
        yield [ShardProcess(process.pid or 0, pipe.recv(), pipe) for process, pipe in started]


@dataclass(frozen=True)
class RandomPlay:
    """Random play, as segments for qfleet and as plain arrays for its peers."""

    segments: list[Transitions]
    arrays: dict[str, np.ndarray]


def random_play(plan: Plan, steps: int = 4096) -> RandomPlay:
    config, rng = plan.config, np.random.default_rng(0)
    env, buffer = (
        make_env(config, plan.spec, seed=0),
        NStepBuffer(plan.spec, config.gamma, config.n_step),
    )
    frame = env.reset()
    buffer.begin(frame)
    cuts, played = [], []
    while len(cuts) * _SEGMENT_STEPS < steps:
        action = int(rng.integers(plan.spec.actions))
        outcome: Outcome = env.step(action)
        played.append((frame, action, np.float32(outcome.reward), outcome.over))
        buffer.add(action, outcome, 0.0, 0.0)
        frame = outcome.frame
        if outcome.over:
            buffer.begin(frame := env.reset())
        if len(buffer) == _SEGMENT_STEPS + config.n_step:
            cuts.append(buffer.cut(_SEGMENT_STEPS)[:2])
    segments = [Transitions.join(cuts[i : i + _BUFFERS]) for i in range(0, len(cuts), _BUFFERS)]
    columns = map(np.array, zip(*played, strict=True))
    return RandomPlay(
        segments, dict(zip(("frames", "actions", "rewards", "ends"), columns, strict=True))
    )


def fill(servers: list[ShardProcess], played: RandomPlay, transitions: int) -> int:
    """Send the played over and over. Returns how many transitions went."""
    writer, rng, sent = Writer(SocketLinks()), np.random.default_rng(0), 0
    writer.connect([server.address for server in servers])
    for segment in itertools.cycle(played.segments):
        writer.send(segment, rng.random(len(segment)))
        sent += len(segment)
        while not writer.delivered():
            writer.wait(0.1)
        if sent >= transitions:
            break
    writer.close()
    return sent
