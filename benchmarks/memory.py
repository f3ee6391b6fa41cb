"""Each process's own memory over 30 minutes with a full replay."""

import time
from statistics import median

import psutil

from benchmarks.options import Options
from benchmarks.training import training

CAPACITY = 20_000
MINUTES = 30


def measure(options: Options) -> dict:
    with training("seaquest", "--capacity", str(CAPACITY), "--shards", "2") as run:
        while (status := run.status())["inserts"] < 2 * CAPACITY:
            time.sleep(1)
        pids = {role["name"]: role["pid"] for role in status["roles"]}
        pids["driver"] = psutil.Process().children()[0].pid
        readings: dict[str, list[float]] = {name: [] for name in pids}
        for _ in range(6 * MINUTES):
            for name, pid in pids.items():
                readings[name].append(_own_bytes(pid) / 1e6)
            time.sleep(10)
        figures: dict = {"steps": run.status()["steps"]}
    for name, megabytes in readings.items():
        first, last = median(megabytes[:6]), median(megabytes[-6:])
        figures[name] = {
            "first_minute_mb": first,
            "last_minute_mb": last,
            "growth": last / first - 1,
        }
    return figures


def _own_bytes(pid: int) -> int:
    """Without the pages of files: the kernel drops idle ones, which would hide a leak."""
    memory = psutil.Process(pid).memory_info()
    return memory.rss - memory.shared
