"""A run with 2,000 stand-ins for its actors. Its driver, shards, learner and sockets are real.

A stand-in has an actor's links, credit and reports, but sends the same segment over and over.
"""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Collection
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import zmq

import qfleet
from benchmarks import rig
from benchmarks.training import await_actors, await_update, ratio_over
from qfleet.fleet import control, ray_fleet
from qfleet.fleet.base import Launch, News, Pulse, Reported, Started
from qfleet.planning.plan import Plan
from qfleet_core.data.transitions import Transitions
from qfleet_core.roles import Directive, Report
from qfleet_replay import sockets
from qfleet_replay.writer import Writer

FLEET, SHRUNK, SHARDS, RATIO = 2000, 200, 2, 16
SEGMENT_STEPS, SEGMENT_SECONDS = 8, 2.0
_PROCESSES = 4


def measure(seconds: float) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        run = qfleet.Run(Path(folder, "run"))
        driver = rig.PROCESSES.Process(target=_drive, args=(run.path,))
        driver.start()
        try:
            await_update(run, driver.is_alive)
            await_actors(run, FLEET)
            figures = {f"{FLEET} actors": _window(run, driver.pid, seconds)}
            run.scale(SHRUNK)
            figures[f"while shrinking to {SHRUNK}"] = _window(run, driver.pid, seconds)
            figures["just after that"] = _window(run, driver.pid, seconds)
            run.stop()
        finally:
            driver.terminate()
            driver.join()
        status = run.status()
    return figures | {"restarts": status["restarts"], "lost": status["steps"] - status["inserts"]}


def _window(run: qfleet.Run, pid: int | None, seconds: float) -> dict[str, float]:
    driver, before = psutil.Process(pid), run.status()
    driver.cpu_percent()
    time.sleep(seconds)
    after = run.status()
    inserts, span = (after[key] - before[key] for key in ("inserts", "wall_seconds"))
    return {
        "actors_at_its_end": after["actors"],
        "segments_stored_a_second": inserts / SEGMENT_STEPS / span,
        "ratio_over_its_setting": ratio_over(before, after) / RATIO,
        "driver_percent_of_a_core": driver.cpu_percent(),
    }


def _drive(out: Path) -> None:
    fleet = {"actors": FLEET, "shards": SHARDS, "samples_per_insert": RATIO, "device": "cpu"}
    with mock.patch.object(ray_fleet, "RayFleet", _FleetWithStandIns):
        qfleet.train("CartPole-v1", out=out, steps=10**9, eval_share=0, progress=False, **fleet)


class _FleetWithStandIns(ray_fleet.RayFleet):
    def __init__(self, plan: Plan, *rest: object) -> None:
        super().__init__(plan, *rest)
        folder = Path(self._undo.enter_context(tempfile.TemporaryDirectory(dir="/tmp")))
        self._server = sockets.Server(folder, self._home, None, None)
        self._undo.callback(self._server.close)
        self._stand_ins, self._lines = control.Downlinks(self._server), {}
        played = rig.random_play(plan, 512).segments[0]
        rows = played.rows[:SEGMENT_STEPS]
        segment = Transitions.join([(rows, played.frames[: rows["stop"].max()])])
        self._pipes = []
        for _ in range(_PROCESSES):
            ours, theirs = rig.PROCESSES.Pipe()
            arguments = (theirs, self._server.address, segment)
            rig.PROCESSES.Process(target=_host, args=arguments, daemon=True).start()
            self._pipes.append(ours)

    def start(self, launch: Launch) -> None:
        if launch.kind != "actor":
            return super().start(launch)
        self._lines[launch.name] = self._stand_ins.open(launch.name)
        self._pipes[launch.index % _PROCESSES].send((launch, self._lines[launch.name]))

    def exchange(self, directive_for: Callable[[str], Directive]) -> list[News]:
        interval = control.report_interval(len(self._lines))
        self._stand_ins.answer(lambda name: control.Orders(directive_for(name), interval))
        news = super().exchange(directive_for)
        return [*news, *self._stand_ins.receive(), *self._stand_ins.silent()]

    def hurry(self, names: Collection[str]) -> None:
        super().hurry(names)
        self._stand_ins.hurry(self._lines[name] for name in names if name in self._lines)

    def best_placed(self, actors: list[str]) -> list[str]:
        return actors

    def drop(self, name: str, reason: str, failed: bool = False) -> None:
        if name not in self._lines:
            return super().drop(name, reason, failed)
        self._stand_ins.close(self._lines.pop(name))


class _StandIn:
    def __init__(self, launch: Launch, line: bytes, driver: sockets.Address, segment: Transitions):
        self._name, self._segment = launch.name, segment
        socket = sockets.connect(zmq.Context.instance(), driver, driver.node, None, line)
        self._uplink = control.Uplink(socket)
        self._writer = Writer(sockets.SocketLinks(driver.node), launch.index)
        self._uplink.send(Started(launch.name, os.getpid(), "stand-in"))
        self._born = self._report_at = time.monotonic()
        self._send_at = self._born + np.random.default_rng(launch.index).random() * SEGMENT_SECONDS
        self._steps, self._leaving, self.done = 0, False, False

    def turn(self) -> None:
        self._uplink.poll()
        if self._uplink.pulse_is_due():
            self._uplink.pulse(Pulse(self._name, 0))
        if not (orders := self._uplink.orders):
            return
        now, finish = time.monotonic(), orders.directive.finish
        self._writer.connect(orders.directive.shards)
        if not self._leaving and (finish or (now > self._send_at and self._writer.has_credit())):
            self._writer.send(self._segment, None, last=finish)
            self._steps, self._leaving = self._steps + len(self._segment), finish
            self._send_at = max(now, self._send_at + SEGMENT_SECONDS)
        if self._uplink.answered and (now > self._report_at or finish):
            self.done = finish and self._writer.delivered()
            report = Report({"steps": self._steps}, {"epsilon": 1.0, "unsent": 0}, done=self.done)
            self._uplink.send(Reported(self._name, report, now - self._born))
            self._report_at = now + orders.interval


def _host(pipe: Connection, driver: sockets.Address, segment: Transitions) -> None:
    sockets.allow_many_sockets()
    everyone: list[_StandIn] = []
    with contextlib.suppress(EOFError):  # the driver has ended
        while True:
            while pipe.poll():
                everyone.append(_StandIn(*pipe.recv(), driver, segment))
            for stand_in in everyone:
                if not stand_in.done:
                    stand_in.turn()
            time.sleep(0.25)
