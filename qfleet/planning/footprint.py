"""How much room a replay will need."""

import numpy as np

from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.settings.config import Config

REPLAY_SHARE = 0.8  # of a node's memory
_BOOKKEEPING_BYTES = 48  # a row, its segment's number and its part of the sum tree
_PROBE_STEPS = 256


def bytes_per_transition(config: Config, spec: Spec) -> float:
    """Measured on a little random play."""
    from qfleet_actors.envs.catalog import make_env
    from qfleet_actors.nstep_buffer import NStepBuffer

    env, buffer = make_env(config, seed=0), NStepBuffer(spec, config.gamma, config.n_step)
    buffer.begin(env.reset())
    steps = min(_PROBE_STEPS, 2**26 // spec.frame_bytes)
    for action in np.random.default_rng(0).integers(spec.actions, size=steps).tolist():
        outcome = env.step(action)
        buffer.add(action, outcome, 0.0, 0.0)
        if outcome.over:
            buffer.begin(env.reset())
    env.close()
    frames = sum(len(buffer.cut(min(64, len(buffer))).frames) for _ in range(0, steps, 64))
    return frames / steps + _BOOKKEEPING_BYTES


def check_memory(config: Config, spec: Spec, memory: int) -> None:
    allowed = REPLAY_SHARE * memory
    if config.capacity * (1.25 * spec.frame_bytes + _BOOKKEEPING_BYTES) <= allowed:
        return  # it would fit even uncompressed
    each = bytes_per_transition(config, spec)
    if config.capacity * each > allowed:
        raise QfleetError(
            f"A replay of {config.capacity:,} transitions at about {each:,.0f} bytes each needs "
            f"{config.capacity * each / 1e9:,.1f} GB, and may use {allowed / 1e9:,.1f} GB of the "
            f"{memory / 1e9:,.1f} GB there are. Set capacity below {int(allowed / each):,}."
        )
