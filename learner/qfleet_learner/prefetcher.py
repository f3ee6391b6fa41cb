"""Keeps draws of several minibatches on order, as far as the replay ratio allows."""

from qfleet_core.data.spec import Spec
from qfleet_core.roles import RatioOrigin
from qfleet_core.settings.config import Config
from qfleet_replay.draw import Draw
from qfleet_replay.limiter import Limiter
from qfleet_replay.reader import Reader

_MAX_DRAW_BYTES = 2**27
_LOOK_STATES, _LOOK_BYTES = 512, 2**23


def batches_per_draw(config: Config, spec: Spec) -> int:
    """Larger draws spread the cost of a request; smaller ones get fresher priorities."""
    samples = 2048 if config.device == "cuda" else 256 if spec.has_images else 1024
    decoded, sent = 2 * spec.observation_bytes, (config.n_step + spec.stack) * spec.frame_bytes
    samples = min(samples, _MAX_DRAW_BYTES // max(decoded, sent))
    return max(1, min(16, samples // config.batch_size))


def states_in_a_look(spec: Spec) -> int:
    """How many the input layer is fitted to at a time."""
    return min(_LOOK_STATES, max(16, _LOOK_BYTES // spec.observation_bytes))


class Prefetcher:
    def __init__(self, config: Config, spec: Spec, reader: Reader) -> None:
        self.actors = 1  # that play
        self._reader = reader
        self._batch_size = config.batch_size
        self._batches = batches_per_draw(config, spec)
        self._ahead = (3 if config.device == "cuda" else 2) * self._batches * config.batch_size
        self._config = config
        self.count_from(RatioOrigin())
        self._min_size = max(1, min(config.warmup, config.capacity))
        self._first_look_size = states_in_a_look(spec)

    def count_from(self, origin: RatioOrigin) -> None:
        config = self._config
        ratio = None if config.samples_per_insert == "off" else config.samples_per_insert
        self._limiter = Limiter(ratio, origin.inserts or config.warmup, config.batch_size)

    @property
    def warm(self) -> bool:
        """False in the warm-up, and again if so much replay was lost that it needs another."""
        return self._reader.size >= self._min_size

    def first_look(self) -> Draw | None:
        """A draw from the warm-up that is not for learning, once there is one."""
        reader = self._reader
        reader.poll()
        draw = reader.collect()
        if not self.warm:
            reader.release(self._min_size - reader.size)
        elif not draw and reader.complete and not reader.on_order:
            reader.order(self._first_look_size)
        return draw

    def next(self, samples: int) -> Draw | None:
        """The next draw, if it has come. `samples` counts those learned from since the origin."""
        reader = self._reader
        reader.poll()
        draw = reader.collect()
        samples += len(draw) if draw else 0
        while reader.complete and self.warm and reader.on_order < self._ahead:
            owed = self._limiter.batches_owed(reader.inserts, samples + reader.on_order)
            if not owed:
                break
            reader.order(int(min(owed, self._batches)) * self._batch_size)
        samples += reader.on_order
        if not self.warm:
            reader.release(self._min_size - reader.size)
        elif self._limiter.actors_may_go(reader.inserts, samples):
            # A larger fleet is heard in larger pieces, so that it costs the learner no more.
            batches = min(self._batches, max(1, self.actors // 4))
            reader.release(self._limiter.inserts_to_earn(reader.inserts, samples, batches))
        return draw

    def waiting_for(self) -> str:
        reader = self._reader
        return "replay" if reader.on_order or reader.queued or not reader.complete else "actors"
