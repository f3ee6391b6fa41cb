"""Whole training runs on Ray, with every process counted: steps for each CPU second."""

import torch

from benchmarks.options import Options
from benchmarks.training import steady_rates, training

_ALONE = ("--device", "cpu", "--actors", "1", "--set", "eval_share=0", "learner_threads=1")
_NATURE = ("pong", "--preset", "nature", "--warmup", "1000", *_ALONE)
_NEARLY_GREEDY = ("epsilon_start=0.1", "epsilon_final=0.1")  # as the peers play


def measure(options: Options) -> dict:
    seconds = 6 * options.seconds  # long enough to hold checkpoints and many segments
    precisions = ["fp32", *["bf16"] * torch.cpu._is_avx512_bf16_supported()]
    atari = {
        f"qfleet_{precision}": _rate(
            8, seconds, *_NATURE, *_NEARLY_GREEDY, f"precision={precision}"
        )
        for precision in precisions
    }
    cartpole = {
        "qfleet_fp32": _rate(64, seconds / 2, "CartPole-v1", "--preset", "cartpole", *_ALONE)
    }
    for rates, peer, task, work in (
        (atari, "sb3", "train_atari", {"game": "pong"}),
        (atari, "rllib", "train_atari", {"game": "pong"}),
        (cartpole, "sb3", "train_cartpole", {}),
    ):
        if figures := options.peer(peer, task, seconds=seconds / 2, **work):
            ours = {name: rate for name, rate in rates.items() if name[7:] in precisions}
            rates[peer] = figures["steps_per_cpu_second"]
            rates |= {f"{name}_over_{peer}": rate / rates[peer] for name, rate in ours.items()}
    return {"nature_on_pong": atari, "cartpole": cartpole}


def _rate(ratio: float, seconds: float, *arguments: str) -> float:
    with training(*arguments) as run:
        return steady_rates(run, ratio, seconds)["steps_per_cpu_second"]
