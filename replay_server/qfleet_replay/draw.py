"""Transitions drawn from several shards, as if from one buffer."""

import numpy as np

from qfleet_core.data.spec import Spec
from qfleet_core.data.transitions import ROW
from qfleet_replay.protocol import Drawn


class Draw:
    """`places[shard]` says where each of that shard's transitions stands in the draw."""

    def __init__(
        self, parts: dict[int, Drawn], places: dict[int, np.ndarray], shares: np.ndarray
    ) -> None:
        self.parts = parts
        self.places = places
        self.rows = np.empty(sum(map(len, places.values())), ROW)
        self.probabilities = np.empty(len(self.rows))
        for shard, part in parts.items():
            self.rows[places[shard]] = part.transitions.rows
            # The chance that was really used: of this shard, then of this item within it.
            self.probabilities[places[shard]] = shares[shard] * part.probabilities

    def __len__(self) -> int:
        return len(self.rows)

    def weights(self, beta: float, batch_size: int) -> np.ndarray:
        """Importance weights [batches, batch_size], with each batch's largest at 1."""
        probabilities = self.probabilities.reshape(-1, batch_size)
        return ((probabilities.min(1, keepdims=True) / probabilities) ** beta).astype(np.float32)

    def decode(self, spec: Spec, start: int, out: np.ndarray, next_out: np.ndarray) -> None:
        """Fill `out` and `next_out` with the observations from `start` on. Releases the GIL."""
        for shard, part in self.parts.items():
            first, stop = self.places[shard].searchsorted((start, start + len(out)))
            places = self.places[shard][first:stop] - start
            part.transitions.decode(spec, slice(first, stop), places, out, next_out)
