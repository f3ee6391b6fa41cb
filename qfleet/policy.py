"""A trained policy, for use with no Ray."""

import contextlib
import os
import secrets
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch

from qfleet.checkpoints import Checkpoints
from qfleet.planning import rules, stored_config
from qfleet.planning.plan import load_code
from qfleet.run import Run
from qfleet_actors.envs import actions, trial
from qfleet_actors.envs.batch import EnvBatch
from qfleet_actors.envs.catalog import find_game, make_gymnasium_env
from qfleet_actors.envs.observations import FrameReader
from qfleet_actors.eval_schedule import eval_envs
from qfleet_actors.evaluator import play
from qfleet_actors.scores import Scores
from qfleet_core.agent.network import QNetwork
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.roles import seeded_globals
from qfleet_core.settings.config import Code, Config, overlay

_IN_AN_EVALUATION = (
    *("env_args", "protocol", "noop_max", "frame_skip", "env_processes"),
    *("eval_episodes", "eval_epsilon", "eval_max_steps"),
)


class Policy:
    def __init__(self, network: QNetwork, updates: int, settings: dict[str, Any]) -> None:
        self.network = network
        self.spec = network.spec
        self._actions = self.spec.action_table()
        self.updates = updates
        self.settings = settings

    @cached_property
    def config(self) -> Config:
        """The run's settings, with all that it takes to make its environment."""
        return stored_config.restore(self.settings, needed=("env", "env_args"))

    def q_values(self, observation: Any, mask: Any = None) -> np.ndarray:
        """One value for each action, which is -inf for an illegal one.

        The observation is as the environment gives it. With `frame_stack` it is that many of
        them, oldest first.
        """
        spec = self.spec
        if spec.stack > 1 and (isinstance(observation, Mapping) or len(observation) != spec.stack):
            raise QfleetError(
                f"This policy takes the last {spec.stack} observations, oldest first."
            )
        stack = observation if spec.stack > 1 else [observation]
        legal = self._legal(stack[-1], mask)
        frames = np.array([self._reader.frame(each, legal) for each in stack])
        q_values = self.batch_q_values(frames.reshape(1, *spec.shape))[0]
        return q_values if legal is None else np.where(legal, q_values, -np.inf)

    def act(self, observation: Any, mask: Any = None) -> Any:
        """The best legal action, as the environment takes it."""
        action = self._actions[self.q_values(observation, mask).argmax()]
        return action.copy() if self.spec.factors else int(action)

    def _legal(self, observation: Any, mask: Any) -> np.ndarray | None:
        place = self.spec.mask
        mask = actions.mask_in(observation) if mask is None and place == "observation" else mask
        if mask is None and place:
            raise QfleetError(
                "This policy was trained with an action mask, and needs one: "
                f"policy.act(observation, mask={actions.PLACES[place]})."
            )
        legal = None if mask is None else actions.legal_actions(mask, self.spec)
        if legal is not None and not legal.any():
            raise QfleetError("The action mask allows no action.")
        return legal

    def batch_q_values(self, observations: np.ndarray) -> np.ndarray:
        """[batch, *spec.shape] -> [batch, actions]."""
        with torch.inference_mode():
            batch = torch.as_tensor(observations, device=self.network.head.weight.device)
            return self.network(batch).cpu().numpy()

    def evaluate(
        self,
        episodes: int | None = None,
        epsilon: float | None = None,
        seed: int | None = None,
        **settings: Any,
    ) -> Scores:
        """Play whole episodes. What you leave out is as in the run's own evaluations.

        `settings` change the environment, as `env_args={"gravity": -5}` does.
        """
        return self.play(self.evaluation_config(episodes, epsilon, seed, settings))

    def play(self, config: Config) -> Scores:
        rng, result = np.random.default_rng(config.seed), Scores()
        with playing(config, self.spec, eval_envs(config), rng) as envs:
            for _ in play(envs, self.batch_q_values, config, rng, result):
                pass
        return result

    def evaluation_config(
        self,
        episodes: int | None,
        epsilon: float | None,
        seed: int | None,
        settings: dict[str, Any],
    ) -> Config:
        changes = {"eval_episodes": episodes, "eval_epsilon": epsilon}
        config = self.config.replace(
            seed=seed, **{k: v for k, v in changes.items() if v is not None}
        )
        if not settings:
            return config
        changed = Config(**overlay(config.given(), settings))
        for key in settings.keys() - set(_IN_AN_EVALUATION):
            raise QfleetError(
                f"An evaluation can change {', '.join(_IN_AN_EVALUATION)}, not {key}."
            )
        rules.check(changed, settings, bool(find_game(changed.env)))
        limit = trial.require_unchanged(changed, self.spec)
        # A cap that was the old time limit gives way to the new one.
        follows = limit and "env_args" in settings and "eval_max_steps" not in settings
        if follows and trial.require_unchanged(config, self.spec) == config.eval_max_steps:
            return changed.replace(eval_max_steps=limit)
        return changed

    @cached_property
    def _reader(self) -> FrameReader:
        if not any(part.flattened for part in self.spec.parts):
            return FrameReader(self.spec, None)
        with contextlib.closing(make_gymnasium_env(self.config, index=0)) as env:
            return FrameReader(self.spec, env.observation_space)


@contextlib.contextmanager
def playing(
    config: Config, spec: Spec, indices: range, rng: np.random.Generator
) -> Iterator[EnvBatch]:
    """Environments for use in the user's process, which repeat from `config`'s seed."""
    seed = secrets.randbits(32) if config.seed is None else config.seed
    with seeded_globals(seed), contextlib.closing(EnvBatch(config, spec, indices, rng)) as envs:
        yield envs


def load_policy(
    run: str | os.PathLike[str],
    *,
    checkpoint: str | int | None = None,
    device: str | torch.device = "cpu",
    env: Code | None = None,
    env_args: dict[str, Any] | None = None,
    network: Code | None = None,
    network_args: dict[str, Any] | None = None,
    head: Code | None = None,
    warn: Callable[[str], None] = warnings.warn,
) -> Policy:
    """Load a run's final weights, or the checkpoint `best`, `latest` or of that update count.

    The code and its arguments are for those that the run could not store.
    """
    run = Run(run)
    again = {"env": env, "env_args": env_args, "network": network, "head": head}
    again["network_args"] = network_args
    settings = run.settings() | {key: value for key, value in again.items() if value is not None}
    config = stored_config.restore(settings, needed=("network", "network_args", "head"))
    config = config.replace(**load_code(config, keys=("network", "head")))
    weights = Checkpoints(run).pick(checkpoint, warn).weights()
    with torch.random.fork_rng(devices=[]):
        q_network = QNetwork(config, run.spec())
    q_network.load(weights)
    return Policy(q_network.set_noise(False).to(device), weights.version, settings)
