"""The Ray actor that holds one role."""

import contextlib
import dataclasses
import os
import shutil
import time
import traceback
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray

from qfleet.fleet import casting
from qfleet.fleet.base import Launch, Lost, News, Reported, Started
from qfleet.fleet.broadcast import Broadcaster
from qfleet.fleet.role_log import RoleLog
from qfleet.fleet.shipping import Parcel
from qfleet_core.errors import QfleetError
from qfleet_core.files import write_atomically
from qfleet_core.roles import Directive, Weights
from qfleet_core.segment import load_kernels
from qfleet_core.spec import Spec
from qfleet_replay.sockets import Keys, SocketLinks, SocketPort

_NAP_SECONDS = 0.05


@dataclass(frozen=True)
class Stage:
    """What all the hosts of a run have in common."""

    parcel: Parcel
    spec: Spec
    scratch: Path  # on each node: ipc sockets, and journals away from the driver
    drivers_node: str
    keys: Keys | None  # None if everything is on one machine


class Host:
    """A role works in slices, two of them queued, so it has no idle time and needs no locks."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._node = ray.get_runtime_context().get_node_id()
        self._broadcaster = Broadcaster()
        self._waits: dict[str, float] = defaultdict(float)
        self._role: Any = None

    def __repr__(self) -> str:
        return getattr(self, "_name", type(self).__name__)

    def node(self) -> str:
        return str(self._node)

    def build(self, stage: Stage, launch: Launch) -> News | QfleetError:
        return self._guarded(self._build, stage, launch)

    def work(self, directive: Directive, seconds: float) -> News | QfleetError:
        return self._guarded(self._work, directive, seconds)

    def _guarded(self, method: Callable[..., News], *arguments: Any) -> News | QfleetError:
        """A user's exception travels as text: the driver may be unable to unpickle it."""
        try:
            return method(*arguments)
        except QfleetError as error:
            return QfleetError(f"{self._name}: {error}")
        except Exception:
            traceback.print_exc()
            return Lost(self._name, traceback.format_exc().rstrip(), raised=True)

    def _build(self, stage: Stage, launch: Launch) -> Started:
        at_home = self._node == stage.drivers_node
        config, host = stage.parcel.unpack(at_home), ray.util.get_node_ip_address()
        address = None
        load_kernels()
        if launch.kind == "shard":
            make_private_folder(stage.scratch)
            port = SocketPort(stage.scratch, self._node, host if stage.keys else None, stage.keys)
            if launch.folder and not at_home:
                launch = dataclasses.replace(launch, folder=stage.scratch / launch.name)
            self._role, address = casting.cast_shard(config, stage.spec, launch, port), port.address
        else:
            import torch

            torch.set_num_threads(casting.torch_threads(config, stage.spec, launch.kind))
            torch.set_flush_denormal(True)
            self._role = casting.cast_with_network(
                *(config, stage.spec, launch),
                links=lambda: SocketLinks(self._node, stage.keys),
                publish=self._broadcaster.publish,
            )
        if launch.kind == "evaluator" and config.until_score is None:
            os.nice(10)  # it takes the time that training leaves
        self._started = time.monotonic()
        self._log = RoleLog(launch.kind)
        return Started(self._name, os.getpid(), host, address)

    def _work(self, directive: Directive, seconds: float) -> Reported:
        role, deadline = self._role, time.monotonic() + seconds
        role.direct(directive)
        self._broadcaster.catch_up()
        while time.monotonic() < deadline:
            if reason := role.step():
                before = time.monotonic()
                role.wait(min(_NAP_SECONDS, max(0.001, deadline - before)))
                self._waits[reason] += time.monotonic() - before
        report, now = role.report(), time.monotonic()
        reported = Reported(self._name, report, now - self._started, dict(self._waits))
        self._log.note(reported)
        return reported

    @ray.method(concurrency_group="weights")
    def offer(self, weights: Weights) -> None:
        self._role.offer(weights)

    def subscribe(self, name: str, handle: Any | None) -> None:
        self._broadcaster.subscribe(name, handle)

    def close(self) -> None:
        if self._role:
            self._role.close()

    # A journal on another node travels to and from the run folder a file at a time.

    def list_files(self, folder: Path) -> list[str]:
        return sorted(path.name for path in folder.glob("[!.]*"))

    def read_file(self, path: Path) -> bytes:
        return path.read_bytes()

    def write_file(self, path: Path, data: bytes) -> None:
        make_private_folder(path.parent.parent)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, data)

    def remove_folder(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        with contextlib.suppress(OSError):  # another shard still uses it
            folder.parent.rmdir()


def make_private_folder(path: Path) -> None:
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise QfleetError(f"{path} must be a folder that only this user can enter.")


# One class for each role, because the dashboard groups actors by class.
HOSTS = {
    kind: ray.remote(concurrency_groups={"weights": 1}, enable_task_events=False)(
        type(kind.title(), (Host,), {"__module__": __name__})
    )
    for kind in ("actor", "shard", "learner", "evaluator")
}
