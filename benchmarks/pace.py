"""The fleet's pace while its driver is paused, or busy with a slow callback, over its usual one."""

import tempfile
import time
from pathlib import Path

import psutil

import qfleet
from benchmarks import rig
from benchmarks.options import Options
from benchmarks.training import await_update

PAUSE_SECONDS, CALLBACK_SECONDS = 10, 3
_ROUNDS = 3
_WORKLOADS = {
    "8 sleepy actors": (
        "benchmarks.scale:Sleepy",
        {"actors": 8, "warmup": 100, "env_processes": False},
    ),
    "CartPole": ("CartPole-v1", {"actors": 1}),
}


def measure(options: Options) -> dict:
    return {name: _measure(*workload) for name, workload in _WORKLOADS.items()}


def _drive(env: str, out: Path, settings: dict) -> None:
    def callback(record: dict) -> None:
        if out.with_name("slow").exists():
            time.sleep(CALLBACK_SECONDS)

    quiet = {"progress": False, "eval_share": 0, "device": "cpu"}
    qfleet.train(env, out=out, steps=10**9, callback=callback, **quiet, **settings)


def _measure(env: str, settings: dict) -> dict[str, float]:
    rates: dict[str, list[float]] = {"usual": [], "paused": [], "slow_callback": []}
    with tempfile.TemporaryDirectory() as folder:
        run, slow = qfleet.Run(Path(folder, "run")), Path(folder, "slow")
        process = rig.PROCESSES.Process(target=_drive, args=(env, run.path, settings))
        process.start()
        driver = psutil.Process(process.pid)
        disturbances = {
            "usual": (lambda: None, lambda: None),
            "paused": (driver.suspend, driver.resume),
            "slow_callback": (slow.touch, slow.unlink),
        }
        try:
            await_update(run, process.is_alive)
            time.sleep(15)
            for name, (begin, end) in [*disturbances.items()] * _ROUNDS:
                before = _fresh_status(run)
                begin()
                time.sleep(PAUSE_SECONDS)
                end()
                after = _fresh_status(run)
                span = after["wall_seconds"] - before["wall_seconds"]
                rates[name].append((after["updates"] - before["updates"]) / span)
        finally:
            process.terminate()
            process.join()
    usual = sum(rates.pop("usual"))
    shares = {f"{name}_over_usual": sum(each) / usual for name, each in rates.items()}
    return {"usual_updates_per_second": usual / _ROUNDS, **shares}


def _fresh_status(run: qfleet.Run) -> dict:
    """The third from now: by then the roles have been heard since the driver came back."""
    for _ in range(3):
        written = run.status()["written_at"]
        while (status := run.status())["written_at"] == written:
            time.sleep(0.02)
    return status
