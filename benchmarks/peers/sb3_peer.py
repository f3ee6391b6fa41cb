"""Stable-Baselines3's DQN: collecting Atari, training speed, and time to a score."""

import time
from statistics import fmean
from typing import Any

import gymnasium as gym
import torch
from atari import make_atari
from meter import Figures, per_cpu_second, run_task
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor
from torch import nn

_EPSILON_STEPS, _MOST_STEPS = 50_000, 10**8


def actor(game: str, seconds: float, envs: int = 16) -> Figures:
    model = _atari_dqn(game, envs, epsilon=0.01, learning_starts=0, gradient_steps=0)
    return _time(model, seconds, steps_per_call=16 * envs)


def train_atari(game: str, seconds: float, envs: int = 8) -> Figures:
    # One batch of 32 for each environment's 4 steps is 8 samples an insert.
    model = _atari_dqn(game, envs, epsilon=0.1, learning_starts=1000, gradient_steps=envs)
    return _time(model, seconds, steps_per_call=4 * envs)


def train_cartpole(seconds: float) -> Figures:
    model = DQN(
        "MlpPolicy",
        gym.make("CartPole-v1", disable_env_checker=True),
        policy_kwargs={"net_arch": [128, 128], "optimizer_kwargs": {"fused": True}},
        learning_rate=2e-3,
        buffer_size=10_000,
        learning_starts=500,
        batch_size=64,
        train_freq=1,
        target_update_interval=50,
        **_constant_epsilon(0.05),
    )
    return _time(model, seconds, steps_per_call=200)


class Small2013(BaseFeaturesExtractor):
    """The network of Mnih et al. (2013), with LayerNorm after its dense layer."""

    def __init__(self, space: gym.Space) -> None:
        super().__init__(space, features_dim=256)
        self.layers = nn.Sequential(
            *(nn.Conv2d(4, 16, 8, 4), nn.ReLU(True), nn.Conv2d(16, 32, 4, 2), nn.ReLU(True)),
            *(nn.Flatten(), nn.Linear(32 * 9 * 9, 256), nn.LayerNorm(256), nn.ReLU(True)),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.layers(x)


def time_to_score(game: str, score: float, seconds: float, threads: int, envs: int = 16) -> Figures:
    """With the best settings that we know. Its training games count, so it pays for no others."""
    started = time.monotonic()
    torch.set_num_threads(threads)
    model = DQN(
        "CnnPolicy",
        VecMonitor(DummyVecEnv([lambda: make_atari(game)] * envs)),
        policy_kwargs={
            "features_extractor_class": Small2013,
            "net_arch": [],
            "optimizer_kwargs": {"eps": 7.5e-5, "fused": True},
        },
        learning_rate=5e-4,
        n_steps=3,
        batch_size=64,
        train_freq=1,  # with 16 environments, 4 samples an insert
        gradient_steps=1,
        target_update_interval=250 * envs,  # in steps, so 250 updates
        buffer_size=100_000,
        learning_starts=5000,
        exploration_final_eps=0.005,
        exploration_fraction=_EPSILON_STEPS / _MOST_STEPS,
        stats_window_size=10,
        seed=1,
    )
    model.policy.to(memory_format=torch.channels_last)
    model.set_logger(Logger(None, []))
    best = -float("inf")

    def go_on(*_: object) -> bool:
        nonlocal best
        if len(model.ep_info_buffer) == model.ep_info_buffer.maxlen:
            best = max(best, fmean(episode["r"] for episode in model.ep_info_buffer))
        return best < score and time.monotonic() - started < seconds

    model.learn(_MOST_STEPS, go_on, log_interval=None)
    seconds = time.monotonic() - started
    return {"seconds": seconds, "steps": model.num_timesteps, "best_score": best}


def _atari_dqn(game: str, envs: int, epsilon: float, **settings: Any) -> DQN:
    model = DQN(
        "CnnPolicy",
        # In one process: `SubprocVecEnv` would spend more CPU on the same steps.
        DummyVecEnv([lambda: make_atari(game)] * envs),
        policy_kwargs={
            "optimizer_class": torch.optim.RMSprop,
            "optimizer_kwargs": {"alpha": 0.95, "eps": 0.003, "centered": True},
        },
        learning_rate=2.5e-4,
        batch_size=32,
        train_freq=4,
        target_update_interval=40_000,  # in steps, so 10,000 updates
        buffer_size=20_000,
        # Keeps one stack for each transition and not two, but cannot tell time limits apart.
        optimize_memory_usage=True,
        replay_buffer_kwargs={"handle_timeout_termination": False},
        **_constant_epsilon(epsilon),
        **settings,
    )
    # Convolutions on a CPU are faster in this layout.
    model.policy.to(memory_format=torch.channels_last)
    # A long run pays the buffer's page faults only once, so pay them before the window opens.
    model.replay_buffer.observations.fill(0)
    return model


def _constant_epsilon(epsilon: float) -> dict[str, float]:
    """Start where the schedule ends, since that is where a run spends most of its time."""
    return {"exploration_initial_eps": epsilon, "exploration_final_eps": epsilon}


def _time(model: DQN, seconds: float, steps_per_call: int) -> Figures:
    model.set_logger(Logger(None, []))  # or each call of `learn` makes a log folder
    model.learn(model.learning_starts + 1)

    def work() -> int:
        before = model.num_timesteps
        model.learn(steps_per_call, reset_num_timesteps=False, log_interval=None)
        return model.num_timesteps - before

    return {"steps_per_cpu_second": per_cpu_second(work, seconds)}


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # an optimiser's averages decay into slow denormal numbers
    run_task(actor, train_atari, train_cartpole, time_to_score)
