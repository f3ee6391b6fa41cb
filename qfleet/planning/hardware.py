"""What a run has to work with."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from qfleet_core.agent.torsos import torso_of
from qfleet_core.data.spec import Spec
from qfleet_core.settings.config import Config

_CGROUP = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")


@dataclass(frozen=True)
class Hardware:
    cores: int
    gpu: bool  # one that torch can use
    memory: int | None  # bytes, on the node that the shards will share, if that is up
    cluster: bool = False  # then each actor reserves a core
    autoscaling: bool = False  # then more nodes may come, of any kind
    gpu_problem: str | None = None  # why a GPU that is there cannot be used
    shared: bool = False  # then these are one run's part of a sweep's hardware
    gpu_share: float = 1.0  # of one GPU, which the learner reserves


def this_machine(device: str = "auto", in_process: bool = False) -> Hardware:
    # torch takes seconds to import, so ask it only where there is a driver.
    if device == "cpu" or not any(Path(file).exists() for file in _GPU_DRIVERS):
        return Hardware(cores(), False, memory())
    problem = gpu_problem() if in_process else _gpu_problem_elsewhere()
    return Hardware(cores(), not problem, memory(), gpu_problem=problem)


def gpu_problem() -> str | None:
    """It runs a kernel, because torch also counts cards that it has no code or no driver for."""
    import torch

    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} is built without CUDA"
    try:
        ones = torch.ones(8, 8, device="cuda")
        (ones @ ones).sum().item()
    except RuntimeError as error:
        return f"torch cannot use the GPU: {str(error).strip().splitlines()[0].rstrip('.')}"
    return None


def _gpu_problem_elsewhere() -> str | None:
    """A CUDA context would hold GPU memory for as long as this process lives."""
    result = _python(f"from {__name__} import gpu_problem; raise SystemExit(gpu_problem())")
    lines = result.stderr.strip().splitlines() or ["torch crashes on the GPU"]
    return lines[-1] if result.returncode else None


def gpu_count() -> int:
    """For a machine on which torch has a GPU."""
    return int(_python("import torch; print(torch.cuda.device_count())").stdout.split()[-1])


def _python(script: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True)


def learner_threads(config: Config, spec: Spec, node_cores: int) -> int:
    if config.learner_threads or not spec.has_images:
        return config.learner_threads or 1
    if config.device == "cpu" and not torso_of(config).threaded:
        return min(2, node_cores)  # one for each of an update's two forward passes
    return min(8, max(1, node_cores // 2))


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [count or 1]
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # v2 and v1
            with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
                quota, period = map(int, " ".join((folder / n).read_text() for n in names).split())
                limits += [max(1, quota // period)] * (quota > 0)
    return min(limits)


def memory() -> int:
    limits = [psutil.virtual_memory().total]
    for folder in _cgroups("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # v2 and v1
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's groups and their parents. A container sees its own group as the root."""
    yield from (_CGROUP, _CGROUP / controller)
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                own = _CGROUP / controllers / group.lstrip("/")
                yield from (folder for folder in (own, *own.parents) if _CGROUP in folder.parents)
