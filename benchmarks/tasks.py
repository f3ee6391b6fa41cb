"""Seconds from the command to a score on small tasks, beside Stable-Baselines3's DQN and PPO."""

import math
import sys
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.options import Options
from benchmarks.peers import task_envs
from benchmarks.training import time_to_score
from qfleet.planning import hardware

TASKS = {
    "CartPole-v1": 475,
    "Acrobot-v1": -100,
    "LunarLander-v3": 200,
    "door_key": 0.9,
    "breakout": 15,
    # The recipes were not tuned on these.
    "MountainCar-v0": -110,
    "space_invaders": 50,
}
_PPO_FIRST = ("CartPole-v1", "Acrobot-v1", "LunarLander-v3")  # as it is the sooner there
_LIMIT = 120  # seconds
_PATIENCE = 3


def measure(options: Options) -> dict:
    return {task: _measure(task, options) for task in options.only or TASKS}


def _measure(task: str, options: Options) -> dict:
    target = f"{task_envs.__file__}:{task}" if hasattr(task_envs, task) else task
    seeds, runs = range(1, options.seeds + 1), []
    for seed in seeds:
        with tempfile.TemporaryDirectory() as folder:
            runs.append(time_to_score(target, TASKS[task], seed, str(_LIMIT), Path(folder)))
        print(task, "qfleet", seed, runs[-1], file=sys.stderr)
    figures = {"qfleet": _summary(runs)}
    ours = figures["qfleet"]["median_seconds"]
    limit = (options.patience or _PATIENCE) * min(ours, _LIMIT)
    for algorithm in ("dqn", "ppo")[:: -1 if task in _PPO_FIRST else 1] if options.peers else ():
        if theirs := _peer(task, algorithm, seeds, limit, options):
            figures[algorithm] = _summary(theirs)
            # The other peer matters only if it is sooner.
            limit = min(limit, figures[algorithm]["median_seconds"])
    if len(figures) == 1:
        return figures
    reached = any(figures[name]["median_seconds"] <= limit for name in figures.keys() - {"qfleet"})
    return figures | {"times_sooner" if reached else "times_sooner_at_least": limit / ours}


def _peer(task: str, algorithm: str, seeds: range, limit: float, options: Options) -> list[dict]:
    runs: list[dict] = []
    work = {"env": task, "algorithm": algorithm, "score": TASKS[task], "seconds": limit}
    for seed in seeds:
        run = options.peer(
            "sb3_tasks", "time_to_score", seed=seed, threads=hardware.cores(), **work
        )
        if not run:
            return []
        runs.append(run)
        print(task, algorithm, seed, run, file=sys.stderr)
        if 2 * sum(not run["solved"] for run in runs) > len(seeds):
            break  # its median is past the limit, whatever the other seeds do
    return runs


def _summary(runs: list[dict]) -> dict:
    seconds = [run["seconds"] if run["solved"] else math.inf for run in runs]
    by_seed = {f"seed_{seed}": run for seed, run in enumerate(runs, 1)}
    return by_seed | {"median_seconds": median(seconds)}
