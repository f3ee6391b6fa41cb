"""Whole training runs on Ray, with every process counted: steps for each CPU second.

The peers are compared with the run that is in fp32 throughout, as they are.
"""

from benchmarks.options import Options
from benchmarks.training import steady_rates, training

_ALONE = ("--device", "cpu", "--actors", "1", "--set", "eval_share=0", "learner_threads=1")
_NATURE = ("pong", "--preset", "nature", "--warmup", "1000", *_ALONE)
_NEARLY_GREEDY = ("epsilon_start=0.1", "epsilon_final=0.1")  # as the peers play


def measure(options: Options) -> dict:
    seconds = 6 * options.seconds  # long enough to hold checkpoints and many segments
    nature = (*_NATURE, *_NEARLY_GREEDY)
    atari = {
        "qfleet": _rate(8, seconds, *nature, "precision=fp32", "actor_precision=fp32"),
        "qfleet_in_its_default_precisions": _rate(8, seconds, *nature),
    }
    cartpole = {"qfleet": _rate(64, seconds / 2, "CartPole-v1", "--preset", "cartpole", *_ALONE)}
    for rates, peer, task, work in (
        (atari, "sb3", "train_atari", {"game": "pong"}),
        (atari, "rllib", "train_atari", {"game": "pong"}),
        (cartpole, "sb3", "train_cartpole", {}),
    ):
        if figures := options.peer(peer, task, seconds=seconds / 2, **work):
            rates[peer] = figures["steps_per_cpu_second"]
            rates[f"qfleet_over_{peer}"] = rates["qfleet"] / rates[peer]
    return {"nature_on_pong": atari, "cartpole": cartpole}


def _rate(ratio: float, seconds: float, *arguments: str) -> float:
    with training(*arguments) as run:
        return steady_rates(run, ratio, seconds)["steps_per_cpu_second"]
