"""When the learner's weights go out to the actors."""

from collections.abc import Callable

from qfleet_core.roles import Weights
from qfleet_core.settings.config import Config
from qfleet_learner.engine import Engine

# Of this thread's time, at most. Beside a GPU it has time to spare.
_SHARE = {"cpu": 0.02, "cuda": 0.05}


class Publisher:
    def __init__(
        self, config: Config, send: Callable[[Weights], None], clock: Callable[[], float]
    ) -> None:
        self._config = config
        self._send = send
        self._clock = clock
        self._version = 0
        self._affordable_at = 0.0

    def publish(self, weights: Weights) -> None:
        self._send(weights)
        self._version = weights.version

    def publish_if_due(self, engine: Engine) -> None:
        now, due = self._clock(), engine.updates - self._version >= self._config.broadcast_every
        if due and now >= self._affordable_at and (weights := engine.weights_soon()):
            self.publish(weights)
            self._affordable_at = now + min(1, (self._clock() - now) / _SHARE[self._config.device])
