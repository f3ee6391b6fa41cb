"""What can be seen of why a run does not learn."""

import math

from qfleet.status_view import figure
from qfleet_actors.seen import Seen
from qfleet_core.settings.config import Config

_SLACK = 0.25  # of the largest return, for the noise in Q-values
_SETTLED_UPDATES = 200  # before which Q-values are those of random weights


def symptoms(
    config: Config, seen: Seen, steps: int, updates: int, mean_max_q: float | None
) -> list[str]:
    low, high = seen.lowest_reward, seen.highest_reward
    if not updates or low is None or high is None:
        return []
    found = []
    remedy = "Reward progress, or explore for longer with epsilon_steps."
    if low == high == 0:
        found.append(f"There has been no reward in {steps:,} steps. {remedy}")
    elif low == high and not seen.terminated:
        found.append(
            f"Every reward has been {figure(low)} and no episode has terminated, so no action "
            f"looks better than another. {remedy}"
        )
    if not seen.observations_vary:
        found.append("The observations are constant. Check what step and reset return.")
    if mean_max_q is not None and updates >= _SETTLED_UPDATES and (low or high):
        horizon = _horizon(config.gamma, seen)
        least, most = (reward * horizon if reward else 0 for reward in (min(low, 0), max(high, 0)))
        least -= config.life_loss_penalty
        slack = _SLACK * max(most, -least)
        if not least - slack <= mean_max_q <= most + slack:
            found.append(
                f"Q-values are beyond any return: mean max Q is {figure(mean_max_q)}, and returns "
                f"lie from {figure(least)} to {figure(most)}. Lower lr, or raise target_every."
            )
    return found


def _horizon(gamma: float, seen: Seen) -> float:
    """The most rewards that a return can sum. Values reach past a time limit."""
    bounded = seen.terminated and not seen.truncated
    steps = seen.longest_episode if bounded else math.inf
    return steps if gamma == 1 else (1 - gamma**steps) / (1 - gamma)
