"""Roles that take turns in one process, in an order that depends on nothing but the seed."""

import contextlib
import os
import platform
import time
from collections.abc import Callable, Collection
from typing import Any

import torch

from qfleet.fleet import role_factory
from qfleet.fleet.base import Kind, Launch, News, Reported, Room, Started
from qfleet.planning.plan import Plan
from qfleet_core.roles import REPEATABLE, Directive, Weights, seeded_globals
from qfleet_replay.transport import LocalLinks, LocalPort


class LocalFleet:
    def __init__(self, plan: Plan) -> None:
        self._config, self._spec = plan.config, plan.spec
        if plan.config.envs_per_actor == 1:  # the textbook loop: each step is learned from at once
            self._config = plan.config.replace(segment_steps=plan.config.segment_steps or 1)
        self._room = Room(plan.hardware)
        self._roles: dict[str, Any] = {}
        self._kinds: dict[Kind, dict[str, Any]] = {
            kind: {} for kind in ("actor", "shard", "learner", "evaluator")
        }
        self._busy: dict[str, float] = {}
        self._news: list[News] = []
        self._weights: Weights | None = None
        self._started = time.monotonic()
        self._rounds = 1 if plan.spec.has_images else 16  # between exchanges
        # This is the user's process: leave torch and the generators as we found them.
        self._undo = contextlib.ExitStack()
        self._undo.enter_context(torch.random.fork_rng([0] if plan.config.device == "cuda" else []))
        self._undo.enter_context(seeded_globals(0))
        self._undo.enter_context(torch.enable_grad())
        self._undo.callback(torch.set_num_threads, torch.get_num_threads())
        self._undo.callback(torch.set_flush_denormal, False)
        torch.set_num_threads(role_factory.torch_threads(plan.config, plan.spec, "learner"))
        torch.set_flush_denormal(True)

    def start(self, launch: Launch) -> None:
        port = LocalPort() if launch.kind == "shard" else None
        role: Any
        if port:
            role = role_factory.make_shard_role(self._config, self._spec, launch, port)
        else:
            role = role_factory.make_role_with_network(
                self._config,
                self._spec,
                launch,
                LocalLinks,
                self._publish,
                lambda: self._weights,
                REPEATABLE,
            )
        self._roles[launch.name] = self._kinds[launch.kind][launch.name] = role
        self._busy[launch.name] = 0.0
        self._news.append(Started(launch.name, os.getpid(), platform.node(), port))

    def _publish(self, weights: Weights) -> None:
        self._weights = weights

    def drop(self, name: str, reason: str = "", failed: bool = False) -> None:
        self._roles.pop(name).close()
        for roles in self._kinds.values():
            roles.pop(name, None)

    def exchange(self, directive_for: Callable[[str], Directive]) -> list[News]:
        if self._news:  # the coordinator must know the shards' addresses first
            news, self._news = self._news, []
            return news
        directives = {name: directive_for(name) for name in self._roles}
        for name, role in self._roles.items():
            role.direct(directives[name])
        for _ in range(self._rounds):
            self._round(directives["learner"].finish)
        seconds = time.monotonic() - self._started
        return [
            Reported(name, role.report(), seconds, {"turn": seconds - self._busy[name]})
            for name, role in self._roles.items()
        ]

    def _round(self, finishing: bool) -> None:
        for actor in self._kinds["actor"]:
            self._step(actor)
        if self._serve() or finishing:
            # The learner does all that it owes. With no ratio, that is a draw for each segment.
            while (waiting := self._step("learner")) not in ("actors", "end"):
                self._serve()
                if waiting is None and self._config.samples_per_insert == "off":
                    break
            self._serve()
        for evaluator in self._kinds["evaluator"]:
            self._step(evaluator)

    def _serve(self) -> bool:
        served = False
        for shard in self._kinds["shard"]:
            while self._step(shard) is None:
                served = True
        return served

    def _step(self, name: str) -> str | None:
        started = time.monotonic()
        waiting: str | None = self._roles[name].step()
        self._busy[name] += time.monotonic() - started
        return waiting

    def hurry(self, names: Collection[str]) -> None:
        pass  # every exchange directs every role

    def room(self) -> Room:
        return self._room

    def best_placed(self, actors: list[str]) -> list[str]:
        return actors

    def close(self) -> None:
        with self._undo:
            for name in list(self._roles):
                self.drop(name)
