"""Roles as Ray actors."""

import hashlib
import secrets
import shutil
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from qfleet.fleet import journal_ferry
from qfleet.fleet.base import Launch, Lost, News, Started
from qfleet.fleet.ray_host import HOSTS, Stage
from qfleet.fleet.ray_session import ONE_THREAD, Session
from qfleet.fleet.shipping import Parcel
from qfleet.planning.plan import Plan
from qfleet.run import Run
from qfleet_core.errors import QfleetError
from qfleet_core.roles import Directive
from qfleet_replay.sockets import Keys

_SLICE_SECONDS = 0.25
_CLOSE_SECONDS = 5


@dataclass
class _Hosted:
    launch: Launch
    handle: Any
    calls: deque[Any] = field(default_factory=deque)
    node: str | None = None
    built: bool = False


class RayFleet:
    def __init__(self, plan: Plan, session: Session, run: Run) -> None:
        self._device = plan.config.device
        self._private = session.private
        self._namespace = f"qfleet-{run.path.name}-{secrets.token_hex(3)}"
        self._home = ray.get_runtime_context().get_node_id()
        # The same after a resume, which then finds the journals that a killed driver left. Not
        # under TMPDIR, which may be too long for a socket's path, or missing on another node.
        key = hashlib.sha256(f"{run.about()['id']}{run.path}".encode(errors="replace")).hexdigest()
        self._scratch = Path("/tmp") / f"qfleet-{key[:16]}"
        keys = None if session.private else Keys()
        parcel = Parcel.pack(plan.config)
        self._stage = ray.put(Stage(parcel, plan.spec, self._scratch, self._home, keys))
        self._hosted: dict[str, _Hosted] = {}
        self._last_node: dict[str, str] = {}
        self._unplaced: list[Launch] = []  # shards, until we know where the learner is
        self._launches = 0

    def start(self, launch: Launch) -> None:
        options: dict[str, Any] = {"num_cpus": int(launch.kind == "actor" and not self._private)}
        near = None
        if launch.kind == "learner" and self._device == "cuda":
            options["num_gpus"] = 1
        elif launch.kind == "shard" and not self._private:
            # Back to its journal if it has one, else beside the learner.
            near = self._last_node.get(launch.name) or self._last_node.get("learner")
            if near is None:
                self._unplaced.append(launch)
                return
        elif launch.kind == "learner":
            near = self._last_node.get("learner") or self._node_for_a_cpu_learner()
        if near:
            options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(near, soft=True)
        if not self._private:
            options["runtime_env"] = {"env_vars": ONE_THREAD}
        self._launches += 1
        # A name is free again only some time after its actor has died.
        namespace = f"{self._namespace}-{self._launches}"
        host = HOSTS[launch.kind].options(name=launch.name, namespace=namespace, **options)
        hosted = self._hosted[launch.name] = _Hosted(launch, host.remote(launch.name))
        hosted.calls.append(hosted.handle.node.remote())

    def _node_for_a_cpu_learner(self) -> str:
        """The driver's, unless that offers no CPUs, as heads that are not meant for work do."""
        cpus = {n["NodeID"]: n["Resources"].get("CPU", 0) for n in ray.nodes() if n["Alive"]}
        return str(self._home if cpus.get(self._home) else max(cpus, key=cpus.__getitem__))

    def drop(self, name: str) -> None:
        self._remove([self._hosted[name]])

    def exchange(self, directive_for: Callable[[str], Directive]) -> list[News]:
        seconds = _SLICE_SECONDS * (1 if len(self._hosted) < 64 else 2)
        for name, hosted in self._hosted.items():
            while hosted.built and len(hosted.calls) < 2:
                hosted.calls.append(hosted.handle.work.remote(directive_for(name), seconds))
        firsts = {hosted.calls[0]: hosted for hosted in self._hosted.values()}
        ready, _ = ray.wait(list(firsts), num_returns=len(firsts), timeout=seconds / 4)
        return [news for call in ready if (news := self._receive(firsts[call]))]

    def unplaced(self, names: list[str]) -> list[str]:
        if self._private:
            return []
        return [name for name in names if name in self._hosted and not self._hosted[name].node]

    def _receive(self, hosted: _Hosted) -> News | None:
        name = hosted.launch.name
        try:
            result = ray.get(hosted.calls.popleft())
            if hosted.node is None:
                self._build(hosted, result)
                return None
        except ray.exceptions.RayError as error:
            ray.kill(self._hosted.pop(name).handle)
            if not isinstance(error, ray.exceptions.RayTaskError):
                return Lost(name, self._why_lost(hosted, error))
            if isinstance(error.cause, QfleetError):
                raise QfleetError(f"{name}: {error.cause}") from None
            return Lost(name, error.traceback_str.partition("\n")[2].rstrip(), raised=True)
        if isinstance(result, Started):
            hosted.built = True
            self._introduce(hosted)
        news: News = result
        return news

    def _build(self, hosted: _Hosted, node: str) -> None:
        hosted.node = self._last_node[hosted.launch.name] = node
        if hosted.launch.folder and node != self._home:
            journal_ferry.send(
                hosted.handle, hosted.launch.folder, self._scratch / hosted.launch.name
            )
        hosted.calls.append(hosted.handle.build.remote(self._stage, hosted.launch))
        unplaced, self._unplaced = self._unplaced, []
        for launch in unplaced:
            self.start(launch)

    def _why_lost(self, hosted: _Hosted, error: Exception) -> str:
        if isinstance(error, ray.exceptions.OutOfMemoryError):
            return "its node ran out of memory"
        for node in ray.nodes():
            if node["NodeID"] == hosted.node and not node["Alive"]:
                self._last_node = {k: v for k, v in self._last_node.items() if v != hosted.node}
                return f"its node {node['NodeManagerAddress']} is gone"
        return "its process died or cannot be reached"

    def _introduce(self, newcomer: _Hosted) -> None:
        """Tell the learner who wants its weights."""
        learner = self._hosted.get("learner")
        if learner and learner.built:
            for hosted in self._hosted.values() if newcomer is learner else [newcomer]:
                if hosted.built and hosted.launch.kind in ("actor", "evaluator"):
                    learner.handle.subscribe.remote(hosted.launch.name, hosted.handle)

    def _remove(self, leaving: list[_Hosted]) -> None:
        # A moment for environments and journals to close in good order.
        closing = [hosted.handle.close.remote() for hosted in leaving if hosted.built]
        if closing:
            ray.wait(closing, num_returns=len(closing), timeout=_CLOSE_SECONDS)
        try:
            for hosted in leaving:
                name, folder = hosted.launch.name, hosted.launch.folder
                if folder and hosted.built and hosted.node != self._home:
                    journal_ferry.fetch(hosted.handle, self._scratch / name, folder)
        finally:
            for hosted in leaving:
                ray.kill(self._hosted.pop(hosted.launch.name).handle)
                if learner := self._hosted.get("learner"):
                    learner.handle.subscribe.remote(hosted.launch.name, None)

    def close(self) -> None:
        self._remove(list(self._hosted.values()))
        shutil.rmtree(self._scratch, ignore_errors=True)
