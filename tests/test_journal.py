import numpy as np
import pytest

from probes import make_shard, numbers, numbers_in, serve
from qfleet_replay.journal import deal_chunks
from qfleet_replay.protocol import Insert
from qfleet_replay.transport import LocalLinks, LocalPort


def filled(folder, count, **settings):
    port = LocalPort()
    shard = make_shard(port, folder=folder, **settings)
    for first in range(0, count, 50):
        priorities = 1.0 + np.arange(first, first + 50)
        port.inbox.append(((LocalLinks(), 0), Insert(0, numbers(first, 50), priorities, False)))
    serve(shard)
    return shard


def contents(shard):
    store = shard.table.store
    keys = np.arange(store.oldest_key, store.next_key)
    held = numbers_in(store.gather(keys % store.capacity)).tolist()
    return dict(
        zip(held, shard.table.priorities(store.oldest_key, store.next_key).round(2), strict=True)
    )


def test_a_killed_shard_returns_with_every_segment(tmp_path):
    before = contents(filled(tmp_path, 5000, capacity=1000))
    assert (
        contents(filled(tmp_path, 0, capacity=1000))
        == before
        == {n: n + 1 for n in range(4000, 5000)}
    )


def test_saved_priorities_return(tmp_path):
    shard = filled(tmp_path, 2000, capacity=1000)
    shard.table.reprioritize(np.array([1000, 1999]), np.array([0.25, 0.5]))
    shard.close()
    after = contents(filled(tmp_path, 0, capacity=1000))
    assert (after[1000], after[1500], after[1999]) == (0.25, 1501, 0.5)


def test_the_disk_is_bounded_by_the_capacity(tmp_path):
    sizes = []
    for count in (5000, 40_000):
        filled(tmp_path / str(count), count, capacity=5000).close()
        sizes.append(sum(file.stat().st_size for file in (tmp_path / str(count)).iterdir()))
    assert sizes[1] < 1.15 * sizes[0]


def test_chunks_can_be_dealt_to_another_number_of_shards(tmp_path):
    shard = filled(tmp_path / "shard-0", 3000, capacity=4000)
    expected = contents(shard)
    shard.close()
    for count in (3, 2, 1):
        folders = [tmp_path / f"shard-{i}" for i in range(count)]
        deal_chunks(tmp_path, folders)
        parts = [contents(filled(folder, 0)) for folder in folders]
        assert {number: p for part in parts for number, p in part.items()} == expected
        assert max(map(len, parts)) <= 3000 / count + 300


@pytest.mark.parametrize("seed", range(30))
def test_damage_costs_only_the_rest_of_its_chunk(tmp_path, seed):
    rng = np.random.default_rng(seed)
    filled(tmp_path, 900, capacity=1000).close()
    victim = sorted(tmp_path.iterdir())[rng.integers(6)]
    data = bytearray(victim.read_bytes())
    at = rng.integers(len(data))
    data[at] ^= int(rng.integers(1, 256))
    victim.write_bytes(data[: at + 1] if seed % 2 else data)
    shard = filled(tmp_path, 0, capacity=1000)
    after = contents(shard)
    assert all(priority == number + 1 for number, priority in after.items())
    if victim.suffix == ".segments":
        assert 600 <= len(after) < 900
        assert victim.name in shard.report().events[0]
    else:
        assert len(after) == 900
