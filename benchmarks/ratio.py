"""The real replay ratio over its setting, while one run goes from 1 to 32 actors and back."""

import time

from benchmarks.options import Options
from benchmarks.training import await_actors, ratio_over, training

RATIO = 16


def measure(options: Options) -> dict:
    settings = ("--samples-per-insert", str(RATIO), "--set", "eval_share=0", "dashboard=false")
    figures = {}
    with training("CartPole-v1", "--actors", "1", "--shards", "2", *settings) as run:
        for actors in (1, 2, 8, 32, 3):
            run.scale(actors)
            await_actors(run, actors)
            before = run.status()
            time.sleep(3 * options.seconds)
            after = run.status()
            figures[f"{actors} actors"] = {
                "at_this_size": ratio_over(before, after) / RATIO,
                "over_the_whole_run": after["samples_per_insert"] / RATIO,
            }
    return figures
