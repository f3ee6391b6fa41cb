"""The replay: samples for each CPU second of shard and client, and memory for each transition."""

import os
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np

from benchmarks import rig
from benchmarks.options import Options
from benchmarks.peers import meter
from qfleet.planning.plan import Plan
from qfleet_learner.prefetcher import Prefetcher
from qfleet_replay.reader import Reader
from qfleet_replay.sockets import SocketLinks

TRANSITIONS = 200_000


def measure(options: Options) -> dict:
    # Everyone gets one core. Across two, Reverb's threads lose time in waking each other.
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    plan = rig.apex("seaquest", device="cpu")
    played = rig.random_play(plan, steps=8192)
    figures: dict = _fill_and_sample(plan, played, options.seconds)
    large = rig.apex("seaquest", device="cpu", capacity=10 * TRANSITIONS)
    figures["at_2M_transitions"] = _fill_and_sample(large, played, options.seconds)
    memory = {}
    for game in rig.GAMES:
        small = rig.apex(game, capacity=TRANSITIONS // 2, save_replay=False, shards=1)
        with rig.shards(small) as servers:
            memory[game] = _fill(small, servers, rig.random_play(small))
    figures["bytes_per_transition_by_game"] = memory | {"mean": fmean(memory.values())}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "seaquest.npz")
        np.savez(path, allow_pickle=False, **played.arrays)
        for peer in ("reverb", "cpprb"):
            if theirs := options.peer(peer, "replay", recording=path, transitions=TRANSITIONS):
                ratios = {f"qfleet_over_it_in_{key}": figures[key] / theirs[key] for key in theirs}
                figures[peer] = theirs | ratios
    return figures


def _fill(plan: Plan, servers: list[rig.ShardProcess], played: rig.RandomPlay) -> float:
    """Returns the growth of the shard's resident memory for each transition."""
    first = rig.fill(servers, played, 1)  # loads the compiled code
    before = meter.resident_bytes(servers[0].pid)
    sent = rig.fill(servers, played, plan.config.capacity - 2 * first)
    return (meter.resident_bytes(servers[0].pid) - before) / sent


def _fill_and_sample(plan: Plan, played: rig.RandomPlay, seconds: float) -> dict[str, float]:
    config, spec, rng = plan.config, plan.spec, np.random.default_rng(0)
    with rig.shards(plan) as servers:
        memory = _fill(plan, servers, played)
        reader = Reader(SocketLinks(), 1, rng)
        reader.connect([servers[0].address])
        prefetcher = Prefetcher(config, spec, reader)
        observations = np.empty((2, config.batch_size, *spec.shape), spec.dtype)

        def sample() -> int:
            while (draw := prefetcher.next(0)) is None:
                reader.wait(1)
            draw.decode(spec, 0, *observations)
            draw.weights(config.beta, config.batch_size)
            reader.reprioritize(draw, rng.random(len(draw)))
            return len(draw)

        sample()  # compiles on a first run
        rate = meter.per_cpu_second(sample, seconds)
        reader.close()
    return {"samples_per_cpu_second": rate, "bytes_per_transition": memory}
