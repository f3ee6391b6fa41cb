"""More actors on more cores, and a fleet the size of Ape-X's feeding four shards."""

import itertools
import time
from multiprocessing.synchronize import Barrier

import numpy as np

from benchmarks import rig
from benchmarks.options import Options
from qfleet.planning import hardware
from qfleet_core.config import Config
from qfleet_core.segment import Segment
from qfleet_replay.sockets import Address, SocketLinks
from qfleet_replay.writer import Writer

CLIENTS, SHARDS = 360, 4
_CLIENTS_IN_A_PROCESS = 45  # each needs some files of the 1,024 that a process may open


def measure(options: Options) -> dict:
    cores = hardware.cores()
    counts = sorted({cores, *(2**i for i in range(cores.bit_length()))})
    rates = {count: _actors(count, options.seconds) for count in counts}
    return {
        "steps_per_second": {f"{count} actors": rate for count, rate in rates.items()},
        "share_of_linear": rates[cores] / (cores * rates[1]),
        "light_clients": _light_clients(options.seconds),
    }


def _in_step(task: object, argument_lists: list[tuple]) -> list:
    """Run a task in one process for each list. They start their clocks together."""
    with rig.PROCESSES.Manager() as manager, rig.PROCESSES.Pool(len(argument_lists)) as pool:
        start = manager.Barrier(len(argument_lists))
        return pool.starmap(task, [(start, *arguments) for arguments in argument_lists], 1)


def _actors(count: int, seconds: float) -> float:
    from benchmarks.actor import ENVS, NEARLY_GREEDY

    plan = rig.apex("seaquest", envs_per_actor=ENVS, **NEARLY_GREEDY)
    with rig.shards(plan) as servers:
        return sum(_in_step(_act, [(plan.config, servers, i, seconds) for i in range(count)]))


def _act(start: Barrier, config: Config, servers: list, index: int, seconds: float) -> float:
    from benchmarks.actor import RealActor  # the light clients do without torch

    actor = RealActor(config, servers, index)
    actor.play()
    start.wait()
    started, steps = time.monotonic(), 0
    while time.monotonic() - started < seconds:
        steps += actor.play() + actor.play()
    return steps / (time.monotonic() - started)


def _light_clients(seconds: float) -> dict:
    plan = rig.apex("seaquest", shards=SHARDS, capacity=2_000_000)
    recording = rig.record(plan)
    with rig.shards(plan) as servers:
        warm = rig.fill(servers, recording, SHARDS * len(recording.segments[0]))
        arguments = ([server.address for server in servers], recording.segments, seconds)
        sent, spans = zip(
            *_in_step(_send, [arguments] * (CLIENTS // _CLIENTS_IN_A_PROCESS)), strict=True
        )
        stored = sum(server.counters()["inserts"] for server in servers) - warm
    return {"transitions_per_second": stored / max(spans), "lost": sum(sent) - stored}


def _send(
    start: Barrier, addresses: list[Address], segments: list[Segment], seconds: float
) -> tuple[int, float]:
    writers = [Writer(SocketLinks(), i) for i in range(_CLIENTS_IN_A_PROCESS)]
    for writer in writers:
        writer.connect(addresses)
    supply, priorities = itertools.cycle(segments), np.ones(len(segments[0]))
    start.wait()
    started, sent = time.monotonic(), 0
    while time.monotonic() - started < seconds:
        for writer in writers:
            _await_credit(writer)
            writer.send(next(supply), priorities)
            sent += len(priorities)
    for writer in writers:
        _await_credit(writer)
    return sent, time.monotonic() - started


def _await_credit(writer: Writer) -> None:
    while not writer.has_credit():
        writer.wait(0.1)
