"""A rough estimate of how fast an H100 learns Atari, and so of the fleet that keeps it busy.

docs/performance.md says which of these figures were measured, and which are assumed.
"""

import math
from typing import NamedTuple

from qfleet_core.data.spec import Spec
from qfleet_core.settings.config import Config

_MOST_UPDATES = 2000  # a second. However small a minibatch is, its kernels take time to launch


class Pace(NamedTuple):
    samples: float  # that the GPU learns from in a second
    steps: float  # that one actor makes in a second

    def actors(self, samples_per_insert: float) -> int:
        return math.ceil(self.samples / samples_per_insert / self.steps)


_NATURE = Pace(310_000, 1_500)  # it stands in for the smaller torsos too
_IMPALA = Pace(30_000, 340)  # at width 2


def estimate(config: Config, spec: Spec) -> Pace | None:
    """None where the emulator's cost, or the torso's, is not known."""
    if spec.kind != "atari" or not isinstance(config.network, str) or config.network == "mlp":
        return None
    samples, steps = _NATURE
    if config.network == "impala":
        samples, steps = (rate * (2 / config.impala_width) ** 2 for rate in _IMPALA)
    return Pace(min(samples, _MOST_UPDATES * config.batch_size), steps)
