"""Roles as Ray actors."""

import contextlib
import hashlib
import secrets
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray

from qfleet.fleet import control, journal_transfer, ray_cluster, scratch
from qfleet.fleet.base import Launch, Lost, News, Room, Started
from qfleet.fleet.broadcast import Origin
from qfleet.fleet.placement import Placement
from qfleet.fleet.ray_host import HOSTS, RunContext, scratch_name
from qfleet.fleet.ray_session import ONE_THREAD, Session
from qfleet.planning.plan import Plan
from qfleet.run import Run
from qfleet_core.roles import Directive
from qfleet_core.settings.user_code import UserCode
from qfleet_replay.sockets import Keys, Server

_TICK_SECONDS = 0.05  # news is taken in batches: waking for each message would cost more
_PLACE_SECONDS = 1.0
_CLOSE_SECONDS = {False: 5.0, True: 1.0}  # for a role that is dismissed, and for one that failed


@dataclass(eq=False)
class _Hosted:
    launch: Launch
    handle: Any
    namespace: str
    node: str | None = None
    line: bytes = b""
    started: bool = False
    calling: bool = False


class RayFleet:
    def __init__(self, plan: Plan, session: Session, run: Run) -> None:
        self._plan = plan
        self._private = session.private
        token = secrets.token_hex(4)
        self._namespace = f"qfleet-{run.path.name}-{token}"
        self._home = ray.get_runtime_context().get_node_id()
        # The same after a resume, which then finds the journals that a killed driver left.
        key = hashlib.sha256(f"{run.about()['id']}{run.path}".encode(errors="replace")).hexdigest()
        self._journals = scratch.ROOT / f"qfleet-{key[:16]}"
        user_code = UserCode.pack(plan.config)
        self._undo = contextlib.ExitStack()
        folder = self._undo.enter_context(scratch.scratch(scratch_name(token, self._home)))
        host, keys = (None, None) if session.private else (ray.util.get_node_ip_address(), Keys())
        server = Server(folder, self._home, host, keys)
        self._undo.callback(server.close)
        self._links = control.Downlinks(server)
        self._context = ray.put(
            RunContext(user_code, plan.spec, server.address, keys, token, self._journals)
        )
        self._hosted: dict[str, _Hosted] = {}
        self._placement = Placement(plan.config.device, plan.hardware, session.private)
        self._deferred: dict[str, Launch] = {}  # until there is a node for the learner
        self._placed_at = 0.0
        self._returned: deque[tuple[_Hosted, Future]] = deque()  # filled by Ray's thread
        self._leaving: deque[tuple[float, Any]] = deque()  # when to kill each handle
        self._launches = 0

    def start(self, launch: Launch) -> None:
        if (options := self._placement.options(launch)) is None:
            self._deferred[launch.name] = launch
            return
        if not self._private:
            options["runtime_env"] = {"env_vars": ONE_THREAD}
        self._launches += 1
        # A name is free again only some time after its actor has died.
        namespace, label = f"{self._namespace}-{self._launches}", launch.name
        if restart := launch.restart:
            label += f", restart {restart.count}: {restart.cause:.100}"
        host = HOSTS[launch.kind].options(name=launch.name, namespace=namespace, **options)
        handle = host.remote(launch.name, label, self._launches)
        self._hosted[launch.name] = _Hosted(launch, handle, namespace)
        self._call(self._hosted[launch.name], handle.node.remote())

    def exchange(self, directive_for: Callable[[str], Directive]) -> list[News]:
        origin, interval = self._origin(), control.report_interval(len(self._hosted))

        def orders_for(name: str) -> control.Orders:
            many = self._hosted[name].launch.kind == "actor"
            return control.Orders(
                directive_for(name), interval if many else control.MIN_INTERVAL, origin
            )

        self._links.answer(orders_for)
        time.sleep(_TICK_SECONDS)
        found = self._links.receive()
        for news in found:
            if isinstance(news, Started):
                self._hosted[news.name].started = True
        for pulse in self._links.silent():
            found.append(pulse)
            if not (hosted := self._hosted[pulse.name]).calling:
                self._call(hosted, hosted.handle.node.remote())  # it fails if the role is dead
        found += self._hear_from_ray()
        self._place_deferred()
        while self._leaving and self._leaving[0][0] < time.monotonic():
            ray.kill(self._leaving.popleft()[1])
        return found

    def _origin(self) -> Origin | None:
        learner = self._hosted.get("learner")
        if learner and learner.started and learner.node:
            return Origin(learner.namespace, learner.node, self._placement.nodes_in_use)
        return None

    def _call(self, hosted: _Hosted, call: Any) -> None:
        hosted.calling = True
        call.future().add_done_callback(lambda future: self._returned.append((hosted, future)))

    def _hear_from_ray(self) -> Iterator[Lost]:
        while self._returned:
            hosted, future = self._returned.popleft()
            hosted.calling = False
            if self._hosted.get(hosted.launch.name) is not hosted:
                continue
            try:
                node = future.result()
                if hosted.node is None:
                    self._begin(hosted, node)
            except ray.exceptions.RayError as error:
                cut_off = isinstance(error, ray.exceptions.ActorUnavailableError)
                if not (cut_off and hosted.started):  # then it may well be at work
                    yield Lost(hosted.launch.name, _why_lost(hosted.node, error))

    def _begin(self, hosted: _Hosted, node: str) -> None:
        launch = hosted.launch
        hosted.node = node
        self._placement.arrive(launch.name, node)
        if launch.folder and node != self._home:
            journal_transfer.send(hosted.handle, launch.folder, self._journals / launch.name)
        hosted.line = self._links.open(launch.name)
        self._call(hosted, hosted.handle.start.remote(self._context, launch, hosted.line))
        if launch.kind == "learner":
            self._placed_at = 0.0  # the shards have waited for this

    def _place_deferred(self) -> None:
        if self._deferred and time.monotonic() - self._placed_at > _PLACE_SECONDS:
            self._placed_at = time.monotonic()
            for name in list(self._deferred):
                self.start(self._deferred.pop(name))

    def hurry(self, names: Collection[str]) -> None:
        self._links.hurry(self._hosted[name].line for name in names if name in self._hosted)

    def room(self) -> Room:
        if self._private:
            return Room(self._plan.hardware)
        waiting = [hosted.launch for hosted in self._hosted.values() if not hosted.node]
        return ray_cluster.room(self._plan, waiting, list(self._deferred.values()))

    def best_placed(self, actors: list[str]) -> list[str]:
        return self._placement.best_first(actors)

    def drop(self, name: str, reason: str, failed: bool = False) -> None:
        if self._deferred.pop(name, None):
            return
        hosted = self._hosted.pop(name)
        self._links.close(hosted.line)
        if hosted.node is None:
            ray.kill(hosted.handle)  # which withdraws its request
            return
        self._placement.leave(name)
        hosted.handle.close.remote(_CLOSE_SECONDS[failed])
        hosted.handle.exit.remote(reason, failed)
        self._leaving.append((time.monotonic() + _CLOSE_SECONDS[failed] + 2, hosted.handle))

    def close(self) -> None:
        started = [hosted for hosted in self._hosted.values() if hosted.started]
        with self._undo:
            try:
                calls = [hosted.handle.close.remote(_CLOSE_SECONDS[False]) for hosted in started]
                ray.wait(calls, num_returns=len(calls), timeout=_CLOSE_SECONDS[False])
                for hosted in started:
                    name, folder = hosted.launch.name, hosted.launch.folder
                    if folder and hosted.node != self._home:
                        journal_transfer.fetch(hosted.handle, self._journals / name, folder)
            finally:
                for hosted in self._hosted.values():
                    ray.kill(hosted.handle)
                for _, handle in self._leaving:
                    ray.kill(handle)


def _why_lost(node_id: str | None, error: Exception) -> str:
    if isinstance(error, ray.exceptions.OutOfMemoryError) or "low on memory" in str(error):
        return "its node ran out of memory"
    if isinstance(error, ray.exceptions.RayTaskError):
        return str(error)
    for node in ray.nodes():
        if node["NodeID"] == node_id and not node["Alive"]:
            return f"its node {node['NodeManagerAddress']} is gone"
    return "its process died"
