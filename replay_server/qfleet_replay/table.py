"""A store and the way it is sampled, apart from any network."""

import numpy as np

from qfleet_core.data.transitions import Transitions
from qfleet_replay.store import Store
from qfleet_replay.sum_tree import SumTree

MIN_PRIORITY = 1e-6  # every transition keeps a chance
_MAX_DECAY = 1 - 1 / 10_000  # for each priority that comes back


class Table:
    """Draws in proportion to priority ** alpha (Schaul et al. 2016); uniformly if alpha is 0."""

    def __init__(self, capacity: int, alpha: float, rng: np.random.Generator) -> None:
        self.store = Store(capacity)
        self._alpha = alpha
        self._rng = rng
        self._tree = SumTree(capacity) if alpha else None
        self._recent_max = 1.0

    @property
    def mass(self) -> float:
        return self._tree.total if self._tree else float(len(self.store))

    @property
    def nbytes(self) -> int:
        return self.store.nbytes + (16 * len(self.store) if self._tree else 0)

    def insert(self, segment: Transitions, priorities: np.ndarray | None) -> None:
        """Without priorities, the transitions start at the recent maximum."""
        keys = self.store.add(segment)
        if self._tree:
            if priorities is None:
                priorities = np.full(len(keys), self._recent_max)
            self._set(keys, priorities[-len(keys) :])

    def sample(self, count: int) -> tuple[Transitions, np.ndarray, np.ndarray]:
        """Independent draws, their keys, and the probability of each."""
        if self._tree:
            slots = self._tree.find(self._rng.random(count) * self.mass)
            probabilities = self._tree.masses[slots] / self.mass
        else:
            slots = self._rng.integers(len(self.store), size=count)
            probabilities = np.full(count, 1 / self.mass)
        return self.store.gather(slots), self.store.keys_in(slots), probabilities

    def reprioritize(self, keys: np.ndarray, priorities: np.ndarray) -> int:
        """Returns how many came too late, for transitions that have left."""
        held = (keys >= self.store.oldest_key) & (keys < self.store.next_key)
        if self._tree and held.any():
            self._set(keys[held], priorities[held])
            faded = self._recent_max * _MAX_DECAY ** len(keys)
            self._recent_max = max(faded, float(priorities[held].max()))
        return len(keys) - int(held.sum())

    def priorities(self, first_key: int, stop_key: int) -> np.ndarray | None:
        """Those of a range of keys. What stands for a key that has left means nothing."""
        if not self._tree:
            return None
        slots = np.arange(first_key, stop_key) % self.store.capacity
        return self._tree.masses[slots] ** (1 / self._alpha)

    def _set(self, keys: np.ndarray, priorities: np.ndarray) -> None:
        assert self._tree
        masses = np.maximum(priorities, MIN_PRIORITY, dtype=np.float64) ** self._alpha
        self._tree.set(keys % self.store.capacity, masses)
