"""Real actors against the bare emulator and torch's bare torso: steps for each CPU second."""

import dataclasses
import sys
import time
from collections.abc import Callable
from statistics import geometric_mean

import numpy as np
import psutil
import torch

from benchmarks import rig
from benchmarks.options import Options
from qfleet.planning.plan import Plan
from qfleet_actors.actor import Actor
from qfleet_actors.envs.atari import Atari
from qfleet_core.agent.network import QNetwork
from qfleet_core.roles import REAL_TIME, Directive
from qfleet_replay.sockets import SocketLinks
from qfleet_replay.writer import Writer

GAMES = rig.GAMES[:8]
ENVS = 16
# A still screen costs an actor less, and an untrained network would repeat one action. So the
# Nature network's choices are overruled, and `btr`'s noise is left on.
_EXPLORATION = {
    "apex": {"exploration": "linear", "epsilon_final": 1},
    "btr": {"exploration": "off"},
}
WITH_SHARD = "qfleet_with_its_shard"
_STORING = ("sb3", "rllib")
_TURN_STEPS = 512
_ROUND_STEPS = 4096  # of the actor. They hold two loads of weights and one audit


class RealActor:
    """First priorities, compression and sending; new weights are on offer."""

    def __init__(self, plan: Plan, servers: list[rig.ShardProcess]) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(0)
        weights = QNetwork(plan.config, plan.spec).weights(0)
        self._actor = Actor(
            *(plan.config, plan.spec, 0),
            lambda: dataclasses.replace(weights),  # another object counts as new weights
            Writer(SocketLinks()),
            np.random.default_rng(0),
            REAL_TIME,
        )
        self._actor.direct(Directive(shards=tuple(server.address for server in servers)))
        self._steps = 0
        self.messages: list[str] = []

    def play(self) -> int:
        for _ in range(_TURN_STEPS // ENVS):
            rig.work(self._actor)
        report, before = self._actor.report(), self._steps
        self.messages += [event for event in report.events if isinstance(event, str)]
        self._steps = report.counters["steps"]
        return self._steps - before

    def close(self) -> None:
        self._actor.close()


class BareEmulator:
    def __init__(self, plan: Plan) -> None:
        self._ale = Atari(str(plan.config.env), plan.config, seed=0).ale
        self._actions = self._ale.getMinimalActionSet()
        self._rng = np.random.default_rng(0)

    def play(self) -> int:
        for choice in self._rng.integers(len(self._actions), size=_TURN_STEPS // 2).tolist():
            for _ in range(4):
                self._ale.act(self._actions[choice])
            if self._ale.game_over():
                self._ale.reset_game()
        return _TURN_STEPS // 2


class BareTorso:
    """In fp32 and channels-last, with no emulator, input layer or head."""

    def __init__(self, plan: Plan) -> None:
        network = QNetwork(plan.config, plan.spec)
        self._torso = network.torso
        self._x = network.input(torch.randint(256, (ENVS, *plan.spec.shape), dtype=torch.uint8))

    @torch.inference_mode()
    def play(self) -> int:
        return sum(len(self._torso(self._x)) for _ in range(3))


def measure(options: Options) -> dict:
    nature, btr = {}, {}
    for game in GAMES:
        nature[game] = _time(_plan(game, "apex"), {"emulator": BareEmulator}, options.seconds)
        for peer in ("sb3", "rllib", "envpool"):
            if figures := options.peer(peer, "actor", game=game):
                nature[game][peer] = figures["steps_per_cpu_second"]
        btr[game] = _time(_plan(game, "btr"), {"torso_in_fp32": BareTorso}, options.seconds)
    return _summary(nature) | {"btr": _summary(btr)}


def _plan(game: str, preset: str) -> Plan:
    no_learner = {"envs_per_actor": ENVS, "shards": 1, "samples_per_insert": "off"}
    return rig.apex(game, preset=preset, **no_learner, **_EXPLORATION[preset])


def _summary(rates: dict[str, dict[str, float]]) -> dict:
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


def _time(plan: Plan, baselines: dict[str, Callable], least_seconds: float) -> dict[str, float]:
    with rig.shards(plan) as servers:
        actor = RealActor(plan, servers)
        players = {"qfleet": actor} | {name: kind(plan) for name, kind in baselines.items()}
        for _ in range(_ROUND_STEPS // 2 // _TURN_STEPS):  # the first audits come more often
            for player in players.values():
                player.play()
        steps, seconds = dict.fromkeys(players, 0), dict.fromkeys(players, 0.0)
        shard = psutil.Process(servers[0].pid)
        shard_seconds = -sum(shard.cpu_times()[:2])
        while sum(seconds.values()) < least_seconds:
            for _ in range(_ROUND_STEPS // _TURN_STEPS):
                for name, player in players.items():  # in turns, so a noisy machine slows both
                    started = time.process_time()
                    steps[name] += player.play()
                    seconds[name] += time.process_time() - started
        shard_seconds += sum(shard.cpu_times()[:2])
        actor.close()
    for message in actor.messages:
        print(f"{plan.config.env}: {message}", file=sys.stderr)
    rates = {name: steps[name] / seconds[name] for name in players}
    return rates | {WITH_SHARD: steps["qfleet"] / (seconds["qfleet"] + shard_seconds)}
