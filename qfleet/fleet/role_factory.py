"""Building a role from its launch. Each role imports only what it needs: torch takes seconds."""

from collections.abc import Callable
from typing import get_args

import numpy as np

from qfleet.fleet.base import Kind, Launch
from qfleet.planning import footprint, hardware
from qfleet_core.agent.torsos import torso_of
from qfleet_core.data.spec import Spec
from qfleet_core.heartbeat import beat
from qfleet_core.roles import Role, Timing, Weights, WeightSource, seed_globals, seeds
from qfleet_core.settings.config import Config
from qfleet_replay.transport import Links, Port


def make_shard_role(config: Config, spec: Spec, launch: Launch, port: Port) -> Role:
    from qfleet_replay.shard import Shard

    return Shard(
        *(config, spec, port, _rng(config, launch)),
        folder=launch.folder,
        inserts=launch.inserts,
        max_bytes=footprint.REPLAY_SHARE * hardware.memory() / config.shards,
    )


def make_role_with_network(
    config: Config,
    spec: Spec,
    launch: Launch,
    links: Callable[[], Links],
    publish: Callable[[Weights], None],
    weights: WeightSource,
    timing: Timing,
) -> Role:
    import torch

    beat()  # or the seconds of that import would count towards a stall in what comes next
    rng = _rng(config, launch)
    torch.manual_seed(int(rng.integers(2**63)))
    seed_globals(torch.initial_seed() % 2**32)
    if launch.kind == "learner":
        from qfleet_learner.learner import Learner
        from qfleet_replay.reader import Reader

        threads = hardware.learner_threads(config, spec, hardware.cores())  # of this node
        config = config.replace(learner_threads=threads)
        return Learner(
            config, spec, Reader(links(), config.shards, rng), publish, timing, launch.checkpoint
        )
    if launch.kind == "actor":
        from qfleet_actors.actor import Actor
        from qfleet_replay.writer import Writer

        return Actor(
            config, spec, launch.index, weights, Writer(links(), launch.index), rng, timing
        )
    from qfleet_actors.evaluator import Evaluator

    return Evaluator(config, spec, weights, rng)


def torch_threads(config: Config, spec: Spec, kind: Kind) -> int:
    if (kind, config.device) != ("learner", "cpu"):
        return 1
    threads = hardware.learner_threads(config, spec, hardware.cores())
    return threads if torso_of(config).threaded else max(1, threads // 2)  # for each of two passes


def _rng(config: Config, launch: Launch) -> np.random.Generator:
    return seeds(config.seed, get_args(Kind).index(launch.kind), launch.index, *launch.life)
