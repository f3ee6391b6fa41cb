"""Epsilon-greedy: which epsilon each environment gets, and the actions that follow."""

import numpy as np

from qfleet_core.config import Config


def epsilons(config: Config, actor: int, actors: int, fleet_steps: int) -> np.ndarray:
    """One epsilon for each of an actor's environments."""
    envs = config.envs_per_actor
    if config.exploration == "ladder":
        # Horgan et al. (2018). Rungs are dealt in turn, so each actor spans the whole ladder.
        rungs = np.arange(envs) * actors + actor
        return 0.4 ** (1 + 7 * rungs / max(1, envs * actors - 1))
    if config.exploration == "off":
        return np.zeros(envs)
    left = max(0.0, 1 - fleet_steps / config.epsilon_steps)
    return np.full(
        envs, config.epsilon_final + left * (config.epsilon_start - config.epsilon_final)
    )


def choose(q: np.ndarray, epsilon: np.ndarray | float, rng: np.random.Generator) -> np.ndarray:
    """Actions for Q-values [environments, actions]."""
    explore, pick = rng.random((2, len(q)))
    return np.where(explore < epsilon, (pick * q.shape[1]).astype(np.int64), q.argmax(1))
