"""One replay ratio for the whole run, as pure counting."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Limiter:
    """Each insert after the warm-up earns the learner `ratio` samples.

    Actors are let go exactly when the learner cannot afford another batch. So one side can always
    move, and they are never further apart than the shards' gates allow, however many actors play.
    """

    ratio: float | None  # None lets both sides run free
    warmup: int
    batch_size: int

    def batches_owed(self, inserts: int, samples: int) -> float:
        if inserts < self.warmup:
            return 0
        if self.ratio is None:
            return math.inf
        return max(0, (self.ratio * (inserts - self.warmup) - samples) // self.batch_size)

    def inserts_to_earn(self, inserts: int, samples: int, batches: int) -> float:
        """How many more it takes until this many batches are owed."""
        if self.ratio is None:
            return 0
        return self.warmup + (samples + batches * self.batch_size) / self.ratio - inserts

    def actors_may_go(self, inserts: int, samples: int) -> bool:
        return self.ratio is None or self.batches_owed(inserts, samples) == 0
