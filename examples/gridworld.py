"""What a replay and a target network each add, on a 10 x 10 gridworld.

python examples/gridworld.py [--seeds 16] [--plot gridworld.png]
"""

import argparse
import copy
import tempfile
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch

import qfleet
from qfleet_actors.envs.gridworld import GOAL, STARTS, move, observe

RIGHT = 3
VARIANTS: dict[str, dict[str, Any]] = {
    "no replay, no target": {"replay": "off", "target": "off"},
    "replay only": {"target": "off"},
    "replay and target": {},
}
PUBLISHED = {  # over 4 seeds
    "no replay, no target": "10%, 0.055",
    "replay only": "100%, 0.026",
    "replay and target": "100%, 0.029",
}


class Result(NamedTuple):
    arrives: float  # the share of start cells from which the greedy policy gets to the goal
    error: float  # of the best Q-value, against the true one
    drag: float


def experiment(variant: str, seed: int, steps: int) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        settings = {"seed": seed, "steps": steps, "eval_share": 0, **VARIANTS[variant]}
        qfleet.train(
            "gridworld", preset="gridworld", out=folder, in_process=True, progress=False, **settings
        )
        policy = qfleet.load_policy(folder)
    errors = [
        abs(policy.q_values(observe((x, y))).max() - 0.9 ** (sum(GOAL) - x - y - 1))
        for x, y in STARTS
    ]
    arrivals = [arrives(policy, cell) for cell in STARTS]
    return Result(float(np.mean(arrivals)), float(np.mean(errors)), drag(policy, seed))


def arrives(policy: qfleet.Policy, cell: tuple[int, int]) -> bool:
    for _ in range(30):
        cell = move(cell, policy.act(observe(cell)))
        if cell == GOAL:
            return True
    return False


def drag(policy: qfleet.Policy, seed: int) -> float:
    """The moving target: when one step raises Q(s, right), how far does the best Q(s') follow?"""
    ratios = []
    for i in np.random.default_rng(seed).integers(len(STARTS), size=200):
        network = copy.deepcopy(policy.network)
        states = torch.tensor(np.array([observe(STARTS[i]), observe(move(STARTS[i], RIGHT))]))
        before = network(states)
        torch.nn.functional.huber_loss(before[0, RIGHT], before[0, RIGHT].detach() + 0.5).backward()
        torch.optim.SGD(network.parameters(), lr=0.05).step()
        after = network(states)
        followed = after[1].max() - before[1].max()
        ratios.append((followed / (after[0, RIGHT] - before[0, RIGHT])).item())
    return float(np.mean(ratios))


def show(results: dict[str, list[Result]], plot: str) -> None:
    print(f"{'variant':<22}{'published':<14}{'measured':<14}seeds at 100%")
    for variant, runs in results.items():
        mean = Result(*np.mean(runs, axis=0))
        measured = f"{mean.arrives:.0%}, {mean.error:.3f}"
        perfect = sum(run.arrives == 1 for run in runs)
        print(f"{variant:<22}{PUBLISHED[variant]:<14}{measured:<14}{perfect} of {len(runs)}")
    moved = np.mean([run.drag for run in results["replay and target"]])
    print(f"\nThe next state's best Q moves {moved:.0%} as much as Q(s, right). Published: 87%.")

    titles = ("Start cells that arrive", "Error of the best Q-value", "How far the target follows")
    figure, axes = plt.subplots(1, 3, figsize=(11, 2.4), sharey=True, layout="constrained")
    for column, (axis, title) in enumerate(zip(axes, titles, strict=True)):
        for row, runs in enumerate(results.values()):
            axis.scatter([run[column] for run in runs], row + np.linspace(-0.2, 0.2, len(runs)), 14)
        axis.set(title=title, yticks=range(len(results)), yticklabels=list(results))
    figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=16)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--plot", default="gridworld.png")
    options = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        jobs = {
            name: [pool.submit(experiment, name, s, options.steps) for s in range(options.seeds)]
            for name in VARIANTS
        }
        show({name: [job.result() for job in runs] for name, runs in jobs.items()}, options.plot)
