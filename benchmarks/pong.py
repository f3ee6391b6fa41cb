"""Seconds from the command to a score of 18 on Pong, with every core of the machine."""

import math
import sys
import time
from pathlib import Path
from statistics import median

from benchmarks.options import Options
from benchmarks.training import time_to_score
from qfleet.planning import hardware

SCORE = 18
_LIMIT = "15min"
_PATIENCE = 15


def measure(options: Options) -> dict:
    folder = Path("runs") / time.strftime("pong-benchmark-%Y%m%d-%H%M%S")
    print(f"Keeping the runs in {folder}", file=sys.stderr)
    runs = {
        f"seed_{seed}": time_to_score("pong", SCORE, seed, _LIMIT, folder / str(seed))
        for seed in range(1, options.seeds + 1)
    }
    ours = median(run["seconds"] if run["solved"] else math.inf for run in runs.values())
    if ours == math.inf:
        return runs
    figures: dict = runs | {"median_seconds": ours}
    work = {
        "score": SCORE,
        "seconds": (options.patience or _PATIENCE) * ours,
        "threads": hardware.cores(),
    }
    if peer := options.peer("sb3", "time_to_score", game="pong", **work):
        ratio = "times_sooner" if peer["best_score"] >= SCORE else "times_sooner_at_least"
        figures |= {"sb3": peer, ratio: peer["seconds"] / ours}
    return figures
