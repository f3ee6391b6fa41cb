"""Every preset and kind of environment, and the commands that use a run: where is the worst gap?"""

import functools
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import wrappers

import qfleet
from benchmarks.options import Options
from qfleet.checkpoints import Checkpoints
from qfleet.results.export import write_onnx
from qfleet.results.report import write_report


def colour_screens() -> gymnasium.Env:
    """A large image environment that gets none of Atari's treatment."""
    return gymnasium.make("ale_py:ALE/Freeway-v5")


def long_vectors() -> gymnasium.Env:
    return wrappers.FrameStackObservation(gymnasium.make("Acrobot-v1"), 200)


def own_torso(shape: tuple[int, ...]) -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Conv2d(shape[0], 16, 8, 8), torch.nn.GELU())


CASES: dict[str, tuple[Any, dict[str, Any]]] = {
    **{
        name: ("qbert", {"preset": name})
        for name in ("fast", "dqn2013", "nature", "apex", "rainbow")
    },
    "own_network": ("qbert", {"network": own_torso, "hidden": 128}),
    "colour_screens": (colour_screens, {}),
    "cartpole": ("CartPole-v1", {"preset": "cartpole"}),
    "gridworld": ("gridworld", {"preset": "gridworld"}),
    "short_vectors": ("MountainCar-v0", {}),
    "one_hot_500": ("Taxi-v4", {}),
    "long_vectors": (long_vectors, {}),
}


def measure(options: Options) -> dict:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        training = {
            name: _train(Path(folder, name), *case, options) for name, case in CASES.items()
        }
        return {"training_in_one_process": training, "on_the_nature_run": _uses(Path(folder))}


def _train(out: Path, target: Any, settings: dict[str, Any], options: Options) -> dict:
    alone = {"in_process": True, "device": "cpu", "learner_threads": 1, "eval_share": 0}
    small = {"warmup": 256, "capacity": 50_000, "time": options.seconds + 5, "seed": 0}
    run = qfleet.train(target, out=out, progress=False, **settings, **alone, **small)
    first, *_, last, _ = (r for r in run.metrics() if r["kind"] == "train" and r["updates"])
    seconds = last["wall_seconds"] - first["wall_seconds"]
    samples, status = last["samples"] - first["samples"], run.status()
    learner = next(role for role in status["roles"] if role["role"] == "learner")
    return {"samples_per_second": samples / seconds, "learners_share": 1 - learner["waiting"]}


def _uses(folder: Path) -> dict[str, float]:
    run = qfleet.Run(folder / "nature")
    checkpoints, policy = Checkpoints(run), qfleet.load_policy(run)
    checkpoint = checkpoints.pick(None, print)
    observation = np.zeros(policy.spec.shape, np.uint8)
    uses: dict[str, Callable[[], object]] = {
        "save_checkpoint": functools.partial(checkpoints.save, "copy", checkpoint),
        "load_policy": functools.partial(qfleet.load_policy, run),
        "act": functools.partial(policy.act, observation),
        "report": functools.partial(write_report, [run], folder / "report.html"),
        "export": functools.partial(write_onnx, policy, folder / "policy.onnx"),
    }
    figures = {f"{name}_ms": 1000 * _median_seconds(use) for name, use in uses.items()}
    result, seconds = _timed(functools.partial(policy.evaluate, 20, 0.05, 0))
    return figures | {"evaluation_steps_per_second": result.steps / seconds}


def _median_seconds(work: Callable[[], Any]) -> float:
    """Quick work is repeated for a second, because one call says little."""
    seconds: list[float] = []
    while sum(seconds) < 1:
        seconds.append(_timed(work)[1])
    return statistics.median(seconds)


def _timed(work: Callable[[], Any]) -> tuple[Any, float]:
    started = time.perf_counter()
    return work(), time.perf_counter() - started
