"""Seconds for 12 short runs as a sweep, beside a shell loop that trains two at a time."""

import shlex
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.options import Options
from benchmarks.training import QFLEET
from qfleet import Run
from qfleet.sweeps.folder import Sweep

_RUNS = 12
_STEPS = 5000
_WORK = ("CartPole-v1", "--steps", str(_STEPS), "--device", "cpu")


def measure(options: Options) -> dict:
    ways = {"shell_loop": _shell_loop, "sweep": _sweep, "sweep_killed_half_way": _killed_sweep}
    return {"seconds": {name: _timed(way) for name, way in ways.items()}}


def _timed(way: Callable[[Path], None]) -> float:
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        way(Path(folder))
        seconds = time.monotonic() - started
        ends = [Run(path.parent).status() for path in Path(folder).glob("*/run.json")]
        assert [(end["steps"], end["eval_is_final"]) for end in ends] == [(_STEPS, True)] * _RUNS
        return seconds


def _shell_loop(folder: Path) -> None:
    train = [*QFLEET, "train", *_WORK, "--in-process", "--seed", "{}", "--out", f"{folder}/{{}}"]
    loop = f"seq {_RUNS} | xargs -P 2 -I {{}} {shlex.join(train)}"
    subprocess.run(loop, shell=True, check=True, stdout=subprocess.DEVNULL)


def _command(folder: Path) -> list[str]:
    return [*QFLEET, "sweep", *_WORK, "--seeds", str(_RUNS), "--out", str(folder)]


def _sweep(folder: Path) -> None:
    subprocess.run(_command(folder), check=True, stdout=subprocess.DEVNULL)


def _killed_sweep(folder: Path) -> None:
    sweep = Sweep(folder)
    with subprocess.Popen(_command(folder), stdout=subprocess.DEVNULL) as process:
        while not sweep.exists() or sweep.status()["counts"]["finished"] < _RUNS // 2:
            assert process.poll() is None
            time.sleep(0.2)
        process.kill()
    _sweep(folder)
