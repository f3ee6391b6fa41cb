"""How much room a replay will need."""

import time

import numpy as np

from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.settings.config import Config

REPLAY_SHARE = 0.8  # of a node's memory
_BOOKKEEPING_BYTES = 48  # a row, its segment's number and its part of the sum tree
_PROBE_STEPS, _PROBE_SECONDS = 256, 3.0


def bytes_per_transition(config: Config, spec: Spec) -> float:
    """Measured on a little random play."""
    from qfleet_actors.envs.base import random_action
    from qfleet_actors.envs.catalog import make_env
    from qfleet_actors.nstep_buffer import NStepBuffer

    env, rng = make_env(config, spec, seed=0), np.random.default_rng(0)
    buffer = NStepBuffer(spec, config.gamma, config.n_step)
    buffer.begin(env.reset())
    deadline = time.monotonic() + _PROBE_SECONDS
    while len(buffer) < min(_PROBE_STEPS, 2**26 // spec.frame_bytes):
        outcome = env.step(action := random_action(env, rng))
        buffer.add(action, outcome, 0.0, 0.0)
        if outcome.over:
            buffer.begin(env.reset())
        if time.monotonic() > deadline:
            break
    env.close()
    steps = len(buffer)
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
