"""An environment's actions as one discrete choice, and the mask that says which are legal."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from qfleet_core.data.spec import Factors, Spec
from qfleet_core.errors import QfleetError

MAX_ACTIONS = 2**16
MAX_COMBINATIONS = 2**12
_KEY, _METHOD = "action_mask", "action_masks"
PLACES = {
    "observation": f'observation["{_KEY}"]',
    "info": f'info["{_KEY}"]',
    "method": f"env.{_METHOD}()",
}


def describe_actions(space: gymnasium.Space) -> dict[str, Any]:
    """The fields of a Spec."""
    if isinstance(space, spaces.Discrete):
        if space.n > MAX_ACTIONS:
            raise QfleetError(f"There are {space.n:,} actions, and the limit is {MAX_ACTIONS:,}.")
        return {"actions": int(space.n), "first_action": int(space.start), "factors": None}
    if isinstance(space, spaces.MultiBinary):
        space = spaces.MultiDiscrete(np.full(space.shape, 2), np.int8)
    if not isinstance(space, spaces.MultiDiscrete):
        advice = "bin them" if isinstance(space, spaces.Box) else "number the combinations"
        kind = "continuous" if isinstance(space, spaces.Box) else "not one discrete choice"
        raise QfleetError(
            f"The actions are {kind}: {space}. Q-learning takes a maximum over all actions, so it "
            "needs a Discrete, MultiDiscrete or MultiBinary space. A gymnasium.ActionWrapper can "
            f"{advice}."
        )
    sizes, starts = (tuple(array.ravel().tolist()) for array in (space.nvec, space.start))
    if (count := math.prod(sizes)) > MAX_COMBINATIONS:
        many = f"{count:,}" if count < 10**30 else f"about 1e{math.log10(count):.0f}"
        raise QfleetError(
            f"The actions have {many} combinations, and the limit is {MAX_COMBINATIONS:,}. "
            "Make the choices one after another, in steps of their own."
        )
    factors = Factors(sizes, starts, space.shape, str(space.dtype))
    return {"actions": count, "first_action": 0, "factors": factors}


def given_mask(place: str | None, env: gymnasium.Env, observation: Any, info: Any) -> Any:
    """The mask in that place, as the environment gives it, or None."""
    if place == "method":
        found = env.get_wrapper_attr(_METHOD) if env.has_wrapper_attr(_METHOD) else None
        return found() if callable(found) else found
    return mask_in(observation if place == "observation" else info) if place else None


def mask_in(holder: Any) -> Any:
    return holder.get(_KEY) if isinstance(holder, Mapping) else None


def legal_actions(mask: Any, spec: Spec) -> np.ndarray:
    """A bool for each action. Factors may have a mask each, in a tuple or end to end."""
    sizes = spec.factors.sizes if spec.factors else ()
    flags = np.hstack(mask) if sizes and isinstance(mask, tuple | list) else np.asarray(mask)
    flags = flags.ravel()
    legal = flags.astype(bool)
    if flags.dtype != bool and (flags != legal).any():
        raise QfleetError(
            f"An action mask holds 1 for a legal action and 0 for the rest, not {flags[:8]}. "
            "To ignore it, set action_mask=false."
        )
    if sizes and len(legal) == sum(sizes):
        each = np.split(legal, np.cumsum(sizes)[:-1])
        return functools.reduce(np.logical_and.outer, each).ravel()
    if len(legal) != spec.actions:
        raise QfleetError(
            f"The action mask has {len(legal):,} entries for {spec.actions:,} actions. "
            "To ignore it, set action_mask=false."
        )
    return legal
