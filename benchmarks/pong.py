"""Seconds from the command to a score of 18 on Pong, with every core of the machine."""

import math
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

import qfleet
from benchmarks.options import Options
from benchmarks.training import QFLEET
from qfleet.planning import hardware

SCORE = 18
SEEDS = range(1, 6)
_LIMIT = "15min"
_FRESH_EPISODES = 30


def measure(options: Options) -> dict:
    folder = Path("runs") / time.strftime("pong-benchmark-%Y%m%d-%H%M%S")
    print(f"Keeping the runs in {folder}", file=sys.stderr)
    runs = {f"seed_{seed}": _train(folder / str(seed), seed) for seed in SEEDS}
    ours = median(run["seconds"] if run["solved"] else math.inf for run in runs.values())
    if ours == math.inf:
        return runs
    figures: dict = runs | {"median_seconds": ours}
    work = {"score": SCORE, "seconds": options.patience * ours, "threads": hardware.cores()}
    if peer := options.peer("sb3", "time_to_score", game="pong", **work):
        ratio = "times_sooner" if peer["best_score"] >= SCORE else "times_sooner_at_least"
        figures |= {"sb3": peer, ratio: peer["seconds"] / ours}
    return figures


def _train(out: Path, seed: int) -> dict:
    options = ("--until-score", str(SCORE), "--time", _LIMIT, "--seed", str(seed), "--out", out)
    started = time.monotonic()
    subprocess.run([*QFLEET, "train", "pong", *options], stdout=subprocess.DEVNULL, check=True)
    seconds, status = time.monotonic() - started, qfleet.Run(out).status()
    fresh = qfleet.load_policy(out).evaluate(_FRESH_EPISODES, seed=1000 + seed)
    return {
        "seconds": seconds,
        "solved": status["solved"],
        "steps": status["steps"],
        "fresh_score": fresh.mean,
    }
