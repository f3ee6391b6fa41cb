"""Stable-Baselines3's DQN: collecting Atari, training on Atari and training on CartPole."""

from typing import Any

import gymnasium as gym
import torch
from atari import make_atari
from meter import Figures, per_cpu_second, run_task
from stable_baselines3 import DQN
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.vec_env import DummyVecEnv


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
    run_task(actor, train_atari, train_cartpole)
