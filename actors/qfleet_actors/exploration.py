"""Epsilon-greedy: which epsilon each environment gets, and the actions that follow."""

import math

import numpy as np

from qfleet_core.settings.config import Config


def epsilons(config: Config, actor: int, actors: int, fleet_steps: int) -> list[float]:
    """One epsilon for each of an actor's environments."""
    envs = config.envs_per_actor
    if config.exploration == "off" or fleet_steps >= (config.epsilon_until or math.inf):
        return [0.0] * envs
    if config.exploration == "ladder":
        # Horgan et al. (2018). Rungs go round the actors, so each actor spans the whole ladder.
        rungs = range(actor, envs * actors, actors)
        return [0.4 ** (1 + 7 * rung / max(1, envs * actors - 1)) for rung in rungs]
    elapsed = fleet_steps / config.epsilon_steps
    left = math.exp(-elapsed) if config.exploration == "exponential" else max(0.0, 1 - elapsed)
    return [config.epsilon_final + left * (config.epsilon_start - config.epsilon_final)] * envs


def choose(q: np.ndarray, epsilons: list[float], rng: np.random.Generator) -> list[int]:
    """Actions for Q-values [environments, actions]. None is taken whose value is -inf."""
    actions = q.argmax(1).tolist()
    rolls = zip(epsilons, rng.random((len(q), 2)).tolist(), strict=True)
    for i, (epsilon, (roll, pick)) in enumerate(rolls):
        if roll < epsilon:
            legal = (q[i] != -np.inf).nonzero()[0]
            actions[i] = int(legal[int(pick * len(legal))])
    return actions
