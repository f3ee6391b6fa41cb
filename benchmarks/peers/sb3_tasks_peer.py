"""Stable-Baselines3's DQN and PPO on the tasks of `benchmarks tasks`."""

import math
import time
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import psutil
import task_envs
import torch
from gymnasium.wrappers import FlattenObservation, TimeLimit
from meter import Figures, run_task
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

_EPISODES = 10


class MinAtarTorso(BaseFeaturesExtractor):
    """The network of Young and Tian (2019), on flattened grids of 10 x 10."""

    def __init__(self, space: gymnasium.Space) -> None:
        super().__init__(space, features_dim=128)
        self.conv = nn.Conv2d(space.shape[0] // 100, 16, 3)
        self.dense = nn.Linear(16 * 8 * 8, 128)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        maps = self.conv(x.view(len(x), 10, 10, -1).permute(0, 3, 1, 2)).relu()
        return self.dense(maps.permute(0, 2, 3, 1).flatten(1)).relu()


def _falling(start: float) -> Callable[[float], float]:
    return lambda remaining: start * remaining


def _dqn(steps: int, explore: float, **settings: Any) -> dict[str, Any]:
    """Epsilon falls as it does in a run of `steps`, and training may go on for longer."""
    schedule = {"steps": 10**8, "exploration_fraction": explore * steps / 10**8}
    return {"policy_kwargs": {"net_arch": [256, 256]}} | schedule | settings


_MINATAR_NET = {"features_extractor_class": MinAtarTorso, "net_arch": []}
_ZOO_LANDER_DQN = _dqn(
    *(100_000, 0.12),
    learning_rate=6.3e-4,
    batch_size=128,
    buffer_size=50_000,
    learning_starts=0,
    target_update_interval=250,
    train_freq=4,
    gradient_steps=-1,
    exploration_final_eps=0.1,
)
_MINATAR = {
    "dqn": _dqn(
        *(300_000, 0.1),
        envs=16,
        policy_kwargs=_MINATAR_NET,
        learning_rate=1e-3,
        n_steps=3,
        batch_size=128,
        buffer_size=100_000,
        learning_starts=2000,
        target_update_interval=1000,
        train_freq=1,
        exploration_final_eps=0.02,
    ),
    "ppo": {
        "envs": 32,
        "steps": 10**7,
        "policy_kwargs": _MINATAR_NET,
        "n_steps": 64,
        "batch_size": 256,
        "n_epochs": 4,
        "learning_rate": 2.5e-3,
        "ent_coef": 0.01,
    },
}
# RL Zoo 2.9's tuned values. It has none for MinAtar, and none for DQN on MiniGrid.
SETTINGS: dict[str, dict[str, dict[str, Any]]] = {
    "CartPole-v1": {
        "dqn": _dqn(
            *(50_000, 0.16),
            learning_rate=2.3e-3,
            batch_size=64,
            buffer_size=100_000,
            learning_starts=1000,
            target_update_interval=10,
            train_freq=256,
            gradient_steps=128,
            exploration_final_eps=0.04,
        ),
        "ppo": {
            "envs": 8,
            "steps": 100_000,
            "n_steps": 32,
            "batch_size": 256,
            "gae_lambda": 0.8,
            "gamma": 0.98,
            "n_epochs": 20,
            "learning_rate": _falling(1e-3),
            "clip_range": _falling(0.2),
        },
    },
    "Acrobot-v1": {
        "dqn": _ZOO_LANDER_DQN,
        "ppo": {"envs": 16, "normalize": True, "n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4},
    },
    "LunarLander-v3": {
        "dqn": _ZOO_LANDER_DQN,
        "ppo": {
            "envs": 16,
            "n_steps": 1024,
            "gae_lambda": 0.98,
            "gamma": 0.999,
            "n_epochs": 4,
            "ent_coef": 0.01,
        },
    },
    "MountainCar-v0": {
        "dqn": _dqn(
            *(120_000, 0.2),
            learning_rate=4e-3,
            batch_size=128,
            buffer_size=10_000,
            learning_starts=1000,
            gamma=0.98,
            target_update_interval=600,
            train_freq=16,
            gradient_steps=8,
            exploration_final_eps=0.07,
        ),
        "ppo": {"envs": 16, "normalize": True, "n_steps": 16, "gae_lambda": 0.98, "n_epochs": 4},
    },
    "door_key": {
        "dqn": _MINATAR["dqn"] | {"policy_kwargs": {"net_arch": [128, 128]}, "gamma": 0.95},
        "ppo": {"envs": 8, "normalize": True, "n_steps": 128, "learning_rate": 2.5e-4},
    },
    "breakout": _MINATAR,
    "space_invaders": _MINATAR,
}


def _make(env: str) -> gymnasium.Env:
    if env in gymnasium.registry:
        return gymnasium.make(env, disable_env_checker=True)
    return TimeLimit(FlattenObservation(getattr(task_envs, env)()), 10_000)


def time_to_score(
    env: str, algorithm: str, score: float, seed: int, seconds: float, threads: int
) -> Figures:
    """From the start of the process until one set of weights has the score twice in a row.

    The clock stands still during evaluations, so the peer pays for none.
    """
    torch.set_num_threads(threads)
    settings = dict(SETTINGS[env][algorithm])
    steps = settings.pop("steps", 10**8)
    envs: Any = DummyVecEnv([lambda: _make(env)] * settings.pop("envs", 1))
    if settings.pop("normalize", False):
        envs = VecNormalize(envs, gamma=settings.get("gamma", 0.99))
    fused = {"optimizer_kwargs": {"fused": True, "eps": 1e-5 if algorithm == "ppo" else 1e-8}}
    settings["policy_kwargs"] = settings.get("policy_kwargs", {}) | fused
    model = {"dqn": DQN, "ppo": PPO}[algorithm]("MlpPolicy", envs, seed=seed, **settings)
    model.policy.to(memory_format=torch.channels_last)
    model.set_logger(Logger(None, []))
    started, due, best, solved = psutil.Process().create_time(), 0.0, -math.inf, False
    tests = DummyVecEnv([lambda: _make(env)] * _EPISODES)
    tests.seed(1000 * seed)
    evaluated = 0
    greedy = (env, algorithm) != ("door_key", "ppo")  # RL Zoo samples actions on MiniGrid

    def go_on(*_: object) -> bool:
        nonlocal started, due, best, solved, evaluated
        now = time.time()
        if now - started >= due and model._n_updates > evaluated:
            means = [_evaluate(model, tests, greedy)]
            means += [_evaluate(model, tests, greedy)] if means[0] >= score else []
            best, solved, evaluated = max(best, min(means)), min(means) >= score, model._n_updates
            due = 1.05 * (now - started)
            started += time.time() - now
        return not solved and time.time() - started < seconds

    model.learn(steps, go_on, log_interval=None)
    spent = time.time() - started
    return {"seconds": spent, "solved": solved, "steps": model.num_timesteps, "best_score": best}


def _evaluate(model: DQN | PPO, tests: DummyVecEnv, greedy: bool) -> float:
    """The mean score of each environment's first episode."""
    normaliser = model.get_vec_normalize_env()
    observations, scores, playing = tests.reset(), np.zeros(_EPISODES), set(range(_EPISODES))
    while playing:
        seen = normaliser.normalize_obs(observations) if normaliser else observations
        actions, _ = model.predict(seen, deterministic=greedy)
        for i in list(playing):
            observations[i], reward, terminated, truncated, _ = tests.envs[i].step(actions[i])
            scores[i] += reward
            playing -= {i} if terminated or truncated else set()
    return float(scores.mean())


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # an optimiser's averages decay into slow denormal numbers
    run_task(time_to_score)
