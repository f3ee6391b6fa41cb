"""Seconds from the command to the first update, beside Ray's own start."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.options import Options
from benchmarks.training import QFLEET, training

_RAY_ALONE = """
from qfleet.fleet import ray_session
with ray_session.private():
    import ray
    ray.get(ray.remote(lambda: None).remote())
    print(flush=True)
"""
_NO_WARMUP = ("--warmup", "64", "--set", "segment_steps=16")


def measure(options: Options) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        ended = str(Path(folder, "run"))
        _command("train", "CartPole-v1", "--in-process", "--steps", "64", "--out", ended)
        seconds = {
            "help": _median(lambda: _command("--help")),
            "train_help": _median(lambda: _command("train", "--help")),
            "status": _median(lambda: _command("status", ended)),
            "ray_alone": _median(_ray_alone),
        }
    for target in ("CartPole-v1", "pong"):
        first = _median(lambda target=target: _first_update(target))
        seconds |= {target: first, f"{target}_beyond_ray": first - seconds["ray_alone"]}
        seconds[f"{target}_in_process"] = _first_update(target, "--in-process")
    return {"seconds": seconds}


def _median(timed: Callable[..., float]) -> float:
    return statistics.median(timed() for _ in range(3))


def _command(*arguments: str) -> float:
    started = time.monotonic()
    subprocess.run([*QFLEET, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - started


def _ray_alone() -> float:
    """Until it has run one empty task."""
    started = time.monotonic()
    with subprocess.Popen([sys.executable, "-c", _RAY_ALONE], stdout=subprocess.PIPE) as process:
        assert process.stdout and process.stdout.readline()
        return time.monotonic() - started


def _first_update(*arguments: str) -> float:
    started = time.monotonic()
    with training(*arguments, *_NO_WARMUP):
        return time.monotonic() - started
