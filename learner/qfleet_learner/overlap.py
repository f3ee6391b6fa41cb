"""Runs the pass over the next states beside the pass that learns. Both only read the weights."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from qfleet_core.agent.torsos import torso_of
from qfleet_core.settings.config import Config

Pass = Callable[[], Tensor]


def overlap(config: Config) -> Callable[[Pass], Pass]:
    """A function that starts a pass, and returns a function that waits for its result."""
    if not _takes_a_thread(config):
        return _at_once
    thread = ThreadPoolExecutor(1, initializer=torch.set_flush_denormal, initargs=(True,))
    return lambda work: thread.submit(work).result


def _at_once(work: Pass) -> Pass:
    result = work()
    return lambda: result


def _takes_a_thread(config: Config) -> bool:
    """The sparse kernels take one thread each. The result must not depend on which runs first."""
    spare = config.device == "cpu" and (config.learner_threads or 1) > 1
    draws = config.noise or config.distribution == "iqn"
    own = config.head or config.target_rule
    by_thread = config.precision == "bf16"  # autocast is a thread's own state
    return spare and not (torso_of(config).threaded or draws or own or by_thread)
