"""The real command, running, for a benchmark to watch."""

import contextlib
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.peers import meter
from qfleet import QfleetError, Run, load_policy

QFLEET = (sys.executable, "-m", "qfleet")
_FRESH_EPISODES = 30


def time_to_score(target: str, score: float, seed: int, limit: str, out: Path) -> dict:
    """On defaults, from the command to its end."""
    options = (f"--until-score={score}", "--time", limit, "--seed", str(seed), "--out", out)
    started = time.monotonic()
    subprocess.run([*QFLEET, "train", target, *options], stdout=subprocess.DEVNULL, check=True)
    seconds, status = time.monotonic() - started, Run(out).status()
    fresh = load_policy(out).evaluate(_FRESH_EPISODES, seed=1000 + seed)
    return {
        "seconds": seconds,
        "solved": status["solved"],
        "steps": status["steps"],
        "fresh_score": fresh.mean,
    }


@contextlib.contextmanager
def training(*arguments: str) -> Iterator[Run]:
    """Yields once the run has made an update."""
    with tempfile.TemporaryDirectory() as folder:
        run = Run(Path(folder, "run"))
        command = [*QFLEET, "train", *arguments, "--steps", "1e9", "--out", run]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as driver:
            try:
                await_update(run, lambda: driver.poll() is None)
                yield run
            finally:
                driver.terminate()


def await_update(run: Run, alive: Callable[[], bool]) -> None:
    while alive():
        with contextlib.suppress(QfleetError):  # the folder is not there yet
            if run.status()["updates"]:
                return
        time.sleep(0.05)
    raise RuntimeError(f"the run in {run.path} ended before its first update")


def await_actors(run: Run, count: int) -> None:
    def playing() -> int:
        return sum(role["role"] == "actor" and "unsent" in role for role in run.status()["roles"])

    while playing() != count:
        if not run.is_live():
            raise RuntimeError(f"the run has ended: {run.status()['reason']}")
        time.sleep(0.5)


def ratio_over(before: dict, after: dict) -> float:
    """Samples an insert between two statuses."""
    return (after["samples"] - before["samples"]) / (after["inserts"] - before["inserts"])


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
