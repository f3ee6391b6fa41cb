"""The real command, running, for a benchmark to watch."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.peers import meter
from qfleet import QfleetError, Run

QFLEET = (sys.executable, "-m", "qfleet")


@contextlib.contextmanager
def training(*arguments: str) -> Iterator[Run]:
    """Yields once the run has made an update."""
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder, "run"))
        command = [*QFLEET, "train", *arguments, "--steps", "1e9", "--out", run]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as driver:
            try:
                while not _has_updated(run):
                    if driver.poll() is not None:
                        raise RuntimeError(f"qfleet train {' '.join(arguments)} failed")
                    time.sleep(0.05)
                yield run
            finally:
                driver.terminate()


def _has_updated(run: Run) -> bool:
    with contextlib.suppress(QfleetError):  # the folder is not there yet
        return bool(run.status()["updates"])
    return False


def steady_rates(run: Run, ratio: float, seconds: float) -> dict[str, float]:
    """Steps that were learned from, a CPU second of every process and a second of the clock.

    Actors play in bursts, so the count comes from the samples, which grow evenly.
    """
    time.sleep(2)
    before, cpu = _next_status(run), meter.cpu_seconds()
    time.sleep(seconds)
    after = _next_status(run)
    steps = (after["samples"] - before["samples"]) / ratio
    return {
        "steps_per_cpu_second": steps / (meter.cpu_seconds() - cpu),
        "steps_per_second": steps / (after["wall_seconds"] - before["wall_seconds"]),
    }


def _next_status(run: Run) -> dict:
    stale = run.status()["updates"]
    while (status := run.status())["updates"] == stale:
        if not run.is_live():
            raise RuntimeError(f"the run has ended: {status['reason']}")
        time.sleep(0.02)
    return status
