"""The Ray actor that holds one role."""

import contextlib
import dataclasses
import functools
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import zmq
from ray._private.worker import global_worker

from qfleet.fleet import broadcast, role_factory
from qfleet.fleet.base import Launch, Started
from qfleet.fleet.control import Uplink
from qfleet.fleet.role_log import readable
from qfleet.fleet.role_loop import RoleLoop
from qfleet.fleet.scratch import make_private_folder, scratch
from qfleet.fleet.weight_file import Stamp, WeightFile
from qfleet.planning import hardware
from qfleet_actors import eval_schedule
from qfleet_core.data.spec import Spec
from qfleet_core.data.transitions import load_kernels
from qfleet_core.errors import QfleetError
from qfleet_core.roles import REAL_TIME, Role
from qfleet_core.settings.config import Config
from qfleet_core.settings.user_code import UserCode
from qfleet_replay import protocol, sockets


@dataclass(frozen=True)
class RunContext:
    """What all the hosts of a run have in common."""

    user_code: UserCode
    spec: Spec
    driver: sockets.Address
    keys: sockets.Keys | None  # None if everything is on one machine
    token: str  # names the run's scratch folders
    journals: Path  # on nodes other than the driver's


def scratch_name(token: str, node: str) -> str:
    return f"{token}-{node[-8:]}"  # several Ray nodes may share a machine


class Host:
    """The role has a thread of its own, so that Ray's calls are answered even if it hangs."""

    def __init__(self, name: str, label: str, number: int) -> None:
        self._name, self._number = name, number
        self._label = readable(label)  # Ray also writes it to the log
        self._node = ray.get_runtime_context().get_node_id()
        self._loop: RoleLoop | None = None

    def __repr__(self) -> str:
        return getattr(self, "_label", type(self).__name__)

    def node(self) -> str:
        return str(self._node)

    def start(self, context: RunContext, launch: Launch, line: bytes) -> None:
        socket = sockets.connect(
            zmq.Context.instance(), context.driver, self._node, context.keys, line
        )
        self._uplink = Uplink(socket)
        self._loop = RoleLoop(launch, functools.partial(self._build, context, launch), self._uplink)

    def _build(
        self, context: RunContext, launch: Launch, stack: contextlib.ExitStack
    ) -> tuple[Role, Started]:
        at_home = self._node == context.driver.node
        config, host = context.user_code.unpack(at_home), ray.util.get_node_ip_address()
        folder = stack.enter_context(scratch(scratch_name(context.token, self._node)))
        load_kernels()
        if launch.kind != "shard":
            role = self._build_with_network(config, context, launch, folder / "weights")
            return role, Started(self._name, os.getpid(), host)
        if launch.folder and not at_home:
            make_private_folder(context.journals)
            launch = dataclasses.replace(launch, folder=context.journals / launch.name)
        port = sockets.SocketPort(
            *(folder, self._node, host if context.keys else None, context.keys),
            max_bytes=protocol.max_request_bytes(config, context.spec),
        )
        role = role_factory.make_shard_role(config, context.spec, launch, port)
        return role, Started(self._name, os.getpid(), host, port.address)

    def _build_with_network(
        self, config: Config, context: RunContext, launch: Launch, path: Path
    ) -> Role:
        import torch

        torch.set_num_threads(role_factory.torch_threads(config, context.spec, launch.kind))
        torch.set_flush_denormal(True)
        if (launch.kind, config.device) == ("learner", "cuda") and (why := hardware.gpu_problem()):
            raise QfleetError(f"device is cuda, but {why}.")
        if launch.kind != "learner" and context.keys:
            arguments = (path, self._node, self._origin)
            threading.Thread(target=broadcast.relay, args=arguments, daemon=True).start()
        self._broadcaster = broadcast.Broadcaster(path, self._number)
        role = role_factory.make_role_with_network(
            *(config, context.spec, launch),
            links=lambda: sockets.SocketLinks(self._node, context.keys),
            publish=self._broadcaster.publish,
            weights=WeightFile(path).newest,
            timing=REAL_TIME,
        )
        if launch.kind == "evaluator":
            os.nice(eval_schedule.niceness(config))
        return role

    def _origin(self) -> broadcast.Origin | None:
        return self._uplink.orders.origin if self._uplink.orders else None

    def weights(self, newer_than: Stamp, period: float) -> tuple[Stamp, Any] | None:
        return self._broadcaster.serve(newer_than, period)

    def close(self, seconds: float) -> None:
        """A moment for environments and journals to close in good order."""
        if self._loop:
            self._loop.stop(seconds)

    def exit(self, reason: str, failed: bool) -> None:
        """The dashboard shows the reason as the exit detail. `ray.kill` could give none."""
        kind = "user" if failed else "intentional_system_exit"
        global_worker.core_worker.drain_and_exit_worker(kind, reason)


# One class for each role, because the dashboard groups actors by class.
HOSTS = {
    kind: ray.remote(enable_task_events=False)(
        type(kind.title(), (Host,), {"__module__": __name__})
    )
    for kind in ("actor", "shard", "learner", "evaluator")
}
