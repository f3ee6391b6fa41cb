"""What a run has to work with."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from qfleet_core.config import SPARSE_NETWORKS, Config
from qfleet_core.spec import Spec

_CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class Hardware:
    cores: int
    gpus: int
    memory: int  # bytes, on the node that the shards will share
    cluster: bool = False  # then each actor reserves a core
    cores_to_come: int = 0  # those of `cores` that an autoscaler has yet to start


def this_machine() -> Hardware:
    return Hardware(cores(), _gpus(), memory())


def learner_threads(config: Config, spec: Spec, node_cores: int) -> int:
    serial = spec.kind == "vector" or (config.network in SPARSE_NETWORKS and config.device == "cpu")
    return config.learner_threads or (1 if serial else min(8, max(1, node_cores // 2)))


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [count or 1]
    with contextlib.suppress(OSError, ValueError):  # no cgroup, or "max"
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        limits.append(max(1, int(quota) // int(period)))
    return min(limits)


def memory() -> int:
    limits = [psutil.virtual_memory().total]
    folders = [_CGROUP, _CGROUP / "memory"]
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controller, group = line.split(":", 2)
            own = _CGROUP / controller / group.lstrip("/")
            folders += [own, *own.parents]
    for folder in folders:
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def _gpus() -> int:
    # torch takes seconds to import, so ask it only where there is a driver.
    if not any(Path(device).exists() for device in ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")):
        return 0
    import torch

    return torch.cuda.device_count()
