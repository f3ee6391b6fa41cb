"""The one stopwatch that times qfleet and its peers. It needs nothing but psutil."""

import contextlib
import json
import sys
import time
from collections.abc import Callable

import psutil

Figures = dict[str, float]


def cpu_seconds() -> float:
    """User and system time used so far by this process and all its descendants."""
    me = psutil.Process()
    total = 0.0
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            # The time of a child that has ended lives on in the parent that waited for it.
            total += times.user + times.system + times.children_user + times.children_system
    return total


def resident_bytes(pid: int | None = None) -> int:
    """The resident memory of one process, by default this one."""
    return int(psutil.Process(pid).memory_info().rss)


def per_cpu_second(work: Callable[[], float], seconds: float, warm_up: float = 1.0) -> float:
    """Call `work` again and again, and return the units it does in a CPU second.

    `work` returns the units (steps, samples) done since its last call. It may do them itself, or
    sleep and report what descendant processes did. The first `warm_up` seconds are not counted.
    """
    _repeat(work, warm_up)
    start = cpu_seconds()
    units = _repeat(work, seconds)
    return units / (cpu_seconds() - start)


def _repeat(work: Callable[[], float], seconds: float) -> float:
    deadline = time.monotonic() + seconds
    units = work()
    while time.monotonic() < deadline:
        units += work()
    return units


def run_task(*tasks: Callable[..., Figures]) -> None:
    """The command line of a peer's script: `TASK JSON_OPTIONS` in, one line of JSON out."""
    by_name = {task.__name__: task for task in tasks}
    name, options = sys.argv[1:]
    if name not in by_name:
        sys.exit(f"unknown task {name!r}; choose from {', '.join(by_name)}")
    print(json.dumps(by_name[name](**json.loads(options))), flush=True)
