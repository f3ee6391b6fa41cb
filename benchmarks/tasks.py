"""Seconds from the command to a score on small tasks, beside Stable-Baselines3's DQN and PPO."""

import math
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from benchmarks.options import Options
from benchmarks.peers import install_peer, task_envs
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
_PEERS = ("dqn", "ppo")
_LIMIT = 120  # seconds
_PATIENCE = 3


def measure(options: Options) -> dict:
    if options.peers:
        install_peer("sb3_tasks")  # once, before two threads need it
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
    # The better peer's median, or where both are stopped.
    limits = [(options.patience or _PATIENCE) * min(ours, _LIMIT)]

    def peer(algorithm: str) -> None:
        work = {"env": task, "algorithm": algorithm, "score": TASKS[task], "threads": 1}
        theirs: list[dict] = []
        for seed in seeds:
            run = options.peer("sb3_tasks", "time_to_score", seed=seed, seconds=min(limits), **work)
            if not run:
                return
            print(task, algorithm, seed, run, file=sys.stderr)
            theirs.append(run)
            if 2 * sum(not run["solved"] for run in theirs) > len(seeds):
                break  # its median is past the limit, whatever the other seeds do
        figures[algorithm] = _summary(theirs)
        limits.append(figures[algorithm]["median_seconds"])

    # These small networks gain nothing from a second thread, so each peer takes one core.
    with ThreadPoolExecutor(hardware.cores()) as pool:
        list(pool.map(peer, _PEERS))
    if len(figures) == 1:
        return figures
    ratio = "times_sooner" if min(limits) < limits[0] else "times_sooner_at_least"
    return figures | {ratio: min(limits) / ours}


def _summary(runs: list[dict]) -> dict:
    seconds = [run["seconds"] if run["solved"] else math.inf for run in runs]
    by_seed = {f"seed_{seed}": run for seed, run in enumerate(runs, 1)}
    return by_seed | {"median_seconds": median(seconds)}
