"""The store and the sampler, against slow and obvious versions."""

from collections import deque

import numpy as np
import pytest
from scipy import stats

from probes import NUMBERS, numbers, numbers_in
from qfleet_replay.store import Store
from qfleet_replay.sum_tree import SumTree
from qfleet_replay.table import Table


@pytest.mark.parametrize("capacity", [1, 5, 64])
@pytest.mark.parametrize("seed", range(3))
def test_the_store_holds_exactly_the_newest(seed, capacity):
    rng, store, obvious = np.random.default_rng(seed), Store(capacity), deque(maxlen=capacity)
    for size in rng.integers(1, 12, size=200).tolist():
        obvious.extend(range(store.next_key, store.next_key + size))
        store.add(numbers(store.next_key, size))
        slots = rng.permutation(len(store))
        gathered = store.gather(slots)
        gathered.check(NUMBERS)
        assert numbers_in(gathered).tolist() == store.keys_in(slots).tolist()
        assert sorted(numbers_in(gathered)) == list(obvious)
        assert store.nbytes < 60 * (capacity + 24)  # frames leave with their rows


@pytest.mark.parametrize("size", [1, 2, 7, 64, 100])
def test_the_tree_finds_what_a_running_sum_finds(size):
    rng, tree, masses = np.random.default_rng(size), SumTree(size), np.zeros(size)
    for _ in range(100):
        slots, values = rng.integers(size, size=5), rng.integers(1, 9, size=5).astype(float)
        tree.set(slots, values)
        for slot, value in zip(slots, values, strict=True):
            masses[slot] = value
        points = rng.random(50) * masses.sum()
        assert tree.total == masses.sum()
        np.testing.assert_array_equal(
            tree.find(points), masses.cumsum().searchsorted(points, "right")
        )


def test_sums_hold_through_a_million_updates():
    rng, tree, filled = np.random.default_rng(0), SumTree(1000), 700
    for _ in range(1000):
        tree.set(rng.integers(filled, size=1000), 10 ** rng.uniform(-8, 6, 1000))
    assert tree.total == pytest.approx(tree.masses.sum(), rel=1e-12)
    tree.set(np.arange(filled), np.full(filled, 1e-8))
    assert tree.total == pytest.approx(filled * 1e-8, rel=1e-12)
    points = np.append(rng.random(10_000), [0, 1, 1 + 1e-15]) * tree.total
    assert tree.find(points).max() == filled - 1


@pytest.mark.parametrize("alpha", [0, 0.6])
def test_draws_follow_the_priorities_that_are_left_after_many_wraps(alpha):
    rng = np.random.default_rng(0)
    table, obvious, late = Table(20, alpha, rng), {}, 0
    for first in range(0, 300, 6):
        priorities = rng.uniform(0.1, 10, 6)
        table.insert(numbers(first, 6), priorities)
        obvious |= dict(zip(range(first, first + 6), priorities, strict=True))
        obvious = dict(sorted(obvious.items())[-20:])
        keys, priorities = rng.integers(max(0, first - 30), first + 6, 4), rng.uniform(0.1, 10, 4)
        assert table.reprioritize(keys, priorities) == sum(key not in obvious for key in keys)
        late += sum(key not in obvious for key in keys)
        obvious |= {k: p for k, p in zip(keys.tolist(), priorities, strict=True) if k in obvious}
    expected = np.array(list(obvious.values())) ** alpha
    expected /= expected.sum()
    segment, keys, probabilities = table.sample(40_000)
    assert late > 0
    np.testing.assert_array_equal(numbers_in(segment), keys)
    np.testing.assert_allclose(probabilities, expected[keys - min(obvious)])
    assert stats.chisquare(np.bincount(keys - min(obvious)), expected * len(keys)).pvalue > 0.001


def test_new_transitions_start_at_the_recent_maximum():
    table = Table(10, 0.5, np.random.default_rng(0))
    table.insert(numbers(0, 2), None)
    table.reprioritize(np.array([0, 1]), np.array([9.0, 0.0]))
    table.insert(numbers(2, 1), None)
    np.testing.assert_allclose(table.priorities(0, 3), [9, 1e-6, 9])
