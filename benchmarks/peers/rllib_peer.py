"""RLlib's DQN: collecting Atari, and training on it as the `nature` preset does."""

from typing import Any

import gymnasium as gym
import numpy as np
import ray
import torch
from atari import make_atari
from meter import Figures, per_cpu_second, run_task
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.dqn.torch.default_dqn_torch_rl_module import DefaultDQNTorchRLModule
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.tune import register_env

NATURE = DefaultModelConfig(
    conv_filters=[[32, 8, 4, "valid"], [64, 4, 2, "valid"], [64, 3, 1, "valid"]],
    head_fcnet_hiddens=[512],
)


def actor(game: str, seconds: float, envs: int = 16) -> Figures:
    config = _config(game, envs, fragment=32).training(
        epsilon=0.01,
        dueling=False,
        num_steps_sampled_before_learning_starts=10**12,  # never
        replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 20_000},
    )
    return _time(config, seconds, warm_up_steps=0)


def train_atari(game: str, seconds: float, envs: int = 8) -> Figures:
    config = _config(game, envs, fragment=4).training(
        epsilon=0.1,
        double_q=False,
        dueling=False,
        train_batch_size_per_learner=32,
        training_intensity=8,  # samples an insert
        lr=2.5e-4,
        grad_clip=None,
        target_network_update_freq=40_000,  # in steps, so 10,000 updates
        num_steps_sampled_before_learning_starts=1000,
        replay_buffer_config={"type": "EpisodeReplayBuffer", "capacity": 20_000},
    )
    return _time(config, seconds, warm_up_steps=1000)


class ByteImageDQN(DefaultDQNTorchRLModule):
    """Scales frames inside the network, so that RLlib moves bytes and not 4 times as much."""

    def _qf_forward_helper(self, batch: dict[str, Any], encoder: Any, head: Any) -> dict[str, Any]:
        scaled = {**batch, Columns.OBS: batch[Columns.OBS] / 255}
        return super()._qf_forward_helper(scaled, encoder, head)


def _channels_last(env: gym.Env) -> gym.Env:
    space = gym.spaces.Box(0, 255, (84, 84, 4), np.uint8)
    return gym.wrappers.TransformObservation(env, lambda stack: np.stack(stack, axis=-1), space)


def _config(game: str, envs: int, fragment: int) -> DQNConfig:
    register_env("atari", lambda _: _channels_last(make_atari(game)))
    return (
        DQNConfig()
        .environment("atari", clip_rewards=True, disable_env_checking=True)
        # All in one process: remote workers would add serialisation to the same work.
        .env_runners(
            num_env_runners=0, num_envs_per_env_runner=envs, rollout_fragment_length=fragment
        )
        .learners(num_learners=0)
        .rl_module(rl_module_spec=RLModuleSpec(ByteImageDQN), model_config=NATURE)
        .reporting(log_gradients=False)
    )


def _time(config: DQNConfig, seconds: float, warm_up_steps: int) -> Figures:
    # RLlib needs Ray even without workers. Start the least of it, and never join a running one.
    ray.init(address="local", num_cpus=1, include_dashboard=False)
    algorithm = config.build_algo()
    steps_per_call = config.num_envs_per_env_runner * config.rollout_fragment_length

    def work() -> int:
        # Not `train`, which would add the cost of compiling a report.
        algorithm.training_step()
        return steps_per_call

    for _ in range(warm_up_steps // steps_per_call):
        work()
    try:
        return {"steps_per_cpu_second": per_cpu_second(work, seconds)}
    finally:
        algorithm.stop()
        ray.shutdown()


if __name__ == "__main__":
    torch.set_flush_denormal(True)  # an optimiser's averages decay into slow denormal numbers
    run_task(actor, train_atari)
