"""Pong to a score of 18, while a random role is killed every minute."""

import os
import random
import signal
import time

from benchmarks.options import Options
from benchmarks.training import training
from qfleet import Run

_KILL_SECONDS = 60


def measure(options: Options) -> dict:
    rng, recoveries = random.Random(0), {}
    with training("pong", "--until-score", "18", "--time", "30min", "--seed", "1") as run:
        victims: list[str] = []
        while _lives_for(run, _KILL_SECONDS - run.status()["wall_seconds"] % _KILL_SECONDS):
            # Each role gets its turn before any gets another.
            victims = victims or rng.sample(["learner", "shard-0", "actor-0", "evaluator"], 4)
            name = victims.pop()
            recoveries[f"{len(recoveries) + 1}: {name}"] = _kill(run, name)
        status = run.status()
    facts = {key: status[key] for key in ("solved", "wall_seconds", "steps", "samples_per_insert")}
    return facts | {"seconds_until_training_goes_on": recoveries}


def _lives_for(run: Run, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while run.is_live() and time.monotonic() < deadline:
        time.sleep(0.2)
    return run.is_live()


def _kill(run: Run, name: str) -> float:
    """Seconds until the role is back at work, and then both inserts and updates have grown."""
    victim, started = _role(run, name), time.monotonic()
    os.kill(victim["pid"], signal.SIGKILL)
    while _lives_for(run, 0.2):
        if (role := _role(run, name))["restarts"] > victim["restarts"] and role["rate"]:
            break
    back = run.status()
    while _lives_for(run, 0.2):
        if all(run.status()[counter] > back[counter] for counter in ("inserts", "updates")):
            break
    return time.monotonic() - started


def _role(run: Run, name: str) -> dict:
    return next(role for role in run.status()["roles"] if role["name"] == name)
