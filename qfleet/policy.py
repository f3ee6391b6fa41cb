"""A trained policy, for use with no Ray."""

import os
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from qfleet.checkpoints import Checkpoints
from qfleet.planning import stored_config
from qfleet.planning.plan import load_code
from qfleet.run import Run
from qfleet_actors.envs.batch import EnvBatch
from qfleet_actors.envs.catalog import make_env
from qfleet_actors.envs.gym import GymEnv, as_frame
from qfleet_actors.evaluator import MAX_ENVS, play
from qfleet_actors.scores import Scores
from qfleet_core.agent.network import QNetwork
from qfleet_core.settings.config import Code, Config


class Policy:
    def __init__(self, network: QNetwork, updates: int, settings: dict[str, Any]) -> None:
        self.network = network
        self.spec = network.input.spec
        self.updates = updates
        self.settings = settings

    @cached_property
    def config(self) -> Config:
        """The run's settings, with all that it takes to make its environment."""
        return stored_config.restore(self.settings, needed=("env", "env_args"))

    def q_values(self, observation: Any) -> np.ndarray:
        """One value for each action, for one observation as the environment gives it."""
        if self.spec.flattened:
            observation = spaces.flatten(self._observation_space, observation)
        return self.batch_q_values(as_frame(observation, self.spec)[None])[0]

    def act(self, observation: Any) -> int:
        """The greedy action, as the environment takes it."""
        return int(self.q_values(observation).argmax()) + self.spec.first_action

    def batch_q_values(self, observations: np.ndarray) -> np.ndarray:
        """[batch, *spec.shape] -> [batch, actions]."""
        with torch.inference_mode():
            batch = torch.as_tensor(observations, device=self.network.input.scale.device)
            return self.network(batch).cpu().numpy()

    def evaluate(
        self, episodes: int | None = None, epsilon: float | None = None, seed: int | None = None
    ) -> Scores:
        """Play whole episodes. What you leave out is as in the run's own evaluations."""
        config = self.evaluation_config(episodes, epsilon, seed)
        rng, result = np.random.default_rng(config.seed), Scores()
        envs = EnvBatch(config, min(config.eval_episodes, MAX_ENVS), rng)
        for _ in play(envs, self.batch_q_values, config, rng, result):
            pass
        envs.close()
        return result

    def evaluation_config(
        self, episodes: int | None, epsilon: float | None, seed: int | None
    ) -> Config:
        changes = {"eval_episodes": episodes, "eval_epsilon": epsilon}
        return self.config.replace(seed=seed, **{k: v for k, v in changes.items() if v is not None})

    @cached_property
    def _observation_space(self) -> spaces.Space:
        env = make_env(self.config, seed=0)
        assert isinstance(env, GymEnv)
        env.close()
        return env.env.observation_space


def load_policy(
    run: str | os.PathLike[str],
    *,
    checkpoint: str | int | None = None,
    device: str | torch.device = "cpu",
    env: Code | None = None,
    env_args: dict[str, Any] | None = None,
    network: Code | None = None,
    head: Code | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> Policy:
    """Load a run's final weights, or the checkpoint `best`, `latest` or of that update count.

    `env`, `env_args`, `network` and `head` are for those that the run could not store.
    """
    run = Run(run)
    again = {"env": env, "env_args": env_args, "network": network, "head": head}
    settings = run.settings() | {key: value for key, value in again.items() if value is not None}
    config = stored_config.restore(settings, needed=("network", "head"))
    config = config.replace(**load_code(config, keys=("network", "head")))
    weights = Checkpoints(run).pick(checkpoint, warn).weights()
    with torch.random.fork_rng(devices=[]):
        q_network = QNetwork(config, run.spec())
    q_network.load(weights)
    return Policy(q_network.set_noise(False).to(device), weights.version, settings)
