"""The textbook DQN on CartPole-v1: it learns, and it wobbles.

python examples/cartpole.py [--seeds 3] [--plot cartpole.png]
"""

import argparse
import functools
import tempfile
from concurrent.futures import ProcessPoolExecutor

import matplotlib.pyplot as plt
import numpy as np

import qfleet

WINDOW = 20  # episodes in a mean


def experiment(seed: int, episodes: int) -> list[float]:
    """The score of each training episode."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {"seed": seed, "episodes": episodes, "eval_share": 0, "out": folder}
        run = qfleet.train(
            "CartPole-v1", preset="cartpole", in_process=True, progress=False, **settings
        )
        return [
            s for record in run.metrics() if record["kind"] == "train" for s in record["scores"]
        ]


def show(runs: list[list[float]], plot: str) -> None:
    figure, axis = plt.subplots(figsize=(7, 3.2), layout="constrained")
    row = "{:<12}{:>12}{:>12}{:>14}".format
    print(row("seed", "best mean", "last mean", "steps"))
    for seed, scores in enumerate(runs):
        means = np.convolve(scores, np.ones(WINDOW) / WINDOW, "valid")
        print(row(seed, f"{means.max():.0f}", f"{means[-1]:.0f}", f"{sum(scores):,.0f}"))
        axis.plot(range(WINDOW, WINDOW + len(means)), means, label=f"seed {seed}")
    print(row("reference", "479 to 488", "261 to 399", "about 170,000"))
    axis.set(xlabel="episode", ylabel=f"mean score of {WINDOW} episodes", ylim=(0, 510))
    axis.legend()
    figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--plot", default="cartpole.png")
    options = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        run_seed = functools.partial(experiment, episodes=options.episodes)
        show(list(pool.map(run_seed, range(options.seeds))), options.plot)
