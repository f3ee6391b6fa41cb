"""A real actor against the bare emulator: steps for each CPU second."""

import dataclasses
import time
from statistics import geometric_mean

import numpy as np
import psutil
import torch

from benchmarks import rig
from benchmarks.options import Options
from qfleet_actors.actor import Actor
from qfleet_actors.envs.atari import Atari
from qfleet_core.agent.network import QNetwork
from qfleet_core.roles import REAL_TIME, Directive
from qfleet_core.settings.config import Config
from qfleet_replay.sockets import SocketLinks
from qfleet_replay.writer import Writer

GAMES = rig.GAMES[:8]
ENVS = 16
NEARLY_GREEDY = {"exploration": "linear", "epsilon_start": 0.01, "epsilon_final": 0.01}
WITH_SHARD = "qfleet_with_its_shard"
_STORING = ("sb3", "rllib")
_TURN_STEPS = 1024


class RealActor:
    """Nature network, first priorities, compression and sending; new weights are on offer."""

    def __init__(self, config: Config, servers: list[rig.ShardProcess], index: int = 0) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        spec = Atari(str(config.env), config, 0).spec
        weights = QNetwork(config, spec).weights(0)
        self._actor = Actor(
            *(config, spec, index),
            lambda: dataclasses.replace(weights),  # another object counts as new weights
            Writer(SocketLinks(), index),
            np.random.default_rng(index),
            REAL_TIME,
        )
        self._actor.direct(Directive(shards=tuple(server.address for server in servers)))

    def play(self) -> int:
        before = self._actor.report().counters["steps"]
        for _ in range(_TURN_STEPS // ENVS):
            rig.work(self._actor)
        return self._actor.report().counters["steps"] - before

    def close(self) -> None:
        self._actor.close()


class BareEmulator:
    def __init__(self, config: Config) -> None:
        self._ale = Atari(str(config.env), config, seed=0).ale
        self._actions = self._ale.getMinimalActionSet()
        self._rng = np.random.default_rng(0)

    def play(self) -> int:
        for choice in self._rng.integers(len(self._actions), size=_TURN_STEPS // 2).tolist():
            for _ in range(4):
                self._ale.act(self._actions[choice])
            if self._ale.game_over():
                self._ale.reset_game()
        return _TURN_STEPS // 2


def measure(options: Options) -> dict:
    rates: dict[str, dict[str, float]] = {game: _time_game(game, options) for game in GAMES}
    names = set.intersection(*map(set, rates.values()))
    means = {name: geometric_mean(r[name] for r in rates.values()) for name in sorted(names)}
    return {
        "games": rates,
        "steps_per_cpu_second": means,
        # Those that store nothing are set against the actor alone.
        "qfleet_over": {
            name: means[WITH_SHARD if name in _STORING else "qfleet"] / mean
            for name, mean in means.items()
            if not name.startswith("qfleet")
        },
    }


def _time_game(game: str, options: Options) -> dict[str, float]:
    plan = rig.apex(game, envs_per_actor=ENVS, shards=1, **NEARLY_GREEDY)
    with rig.shards(plan) as servers:
        actor = RealActor(plan.config, servers)
        players = {"qfleet": actor.play, "emulator": BareEmulator(plan.config).play}
        actor.play()
        actor.play()
        steps, seconds = dict.fromkeys(players, 0), dict.fromkeys(players, 0.0)
        shard = psutil.Process(servers[0].pid)
        shard_seconds = -sum(shard.cpu_times()[:2])
        while sum(seconds.values()) < options.seconds:
            # In turns, so that a noisy machine slows both. Two of the actor's hold one weight load.
            for name, play in players.items():
                started = time.process_time()
                steps[name] += play() + play()
                seconds[name] += time.process_time() - started
        shard_seconds += sum(shard.cpu_times()[:2])
        actor.close()
    rates = {name: steps[name] / seconds[name] for name in players}
    rates[WITH_SHARD] = steps["qfleet"] / (seconds["qfleet"] + shard_seconds)
    for peer in ("sb3", "rllib", "envpool"):
        if figures := options.peer(peer, "actor", game=game):
            rates[peer] = figures["steps_per_cpu_second"]
    return rates
