import itertools
import os
import shutil

import numpy as np
import pytest

import qfleet
from probes import decode, make_shard, numbers, numbers_in, serve
from qfleet_replay.chunks import read_chunk
from qfleet_replay.protocol import Insert
from qfleet_replay.resharding import reshard
from qfleet_replay.transport import LocalLinks, LocalPort


def filled(folder, count, start=0, **settings):
    port = LocalPort()
    shard = make_shard(port, folder=folder, **settings)
    for first in range(start, start + count, 50):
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


def stopped_run(root, counts, capacity):
    """Fills a shard with each count, and returns all they hold, under priorities of their own."""
    held = {}
    for i, count in enumerate(counts):
        shard = filled(
            root / f"shard-{i}", count, 10_000 * i, capacity=capacity, shards=len(counts)
        )
        keys = np.arange(count)
        shard.table.reprioritize(keys, 0.5 + (7 * keys + i) % 1000)
        held |= contents(shard)
        shard.close()
    return held


def deal(root, shards, capacity):
    folders = [root / f"shard-{i}" for i in range(shards)]
    reshard(root, folders, capacity)
    return folders


def resumed_run(root, shards, capacity):
    folders = deal(root, shards, capacity)
    parts = [contents(filled(folder, 0, capacity=capacity, shards=shards)) for folder in folders]
    held = {number: priority for part in parts for number, priority in part.items()}
    assert sum(map(len, parts)) == len(held)
    assert max(map(len, parts)) - min(map(len, parts)) <= 1
    assert sorted(root.iterdir()) == sorted(folders)
    return held


@pytest.mark.parametrize(
    ("counts", "capacity", "series"),
    [
        ([9150], 8000, [12, 12, 5, 1]),
        ([1450, 1300, 1650], 3000, [2, 7, 64, 3]),
        ([400, 350], 3000, [5, 1, 2]),
        ([1000, 50, 0], 3000, [3]),
        ([50], 7, [7, 2]),
    ],
)
def test_any_number_of_shards_takes_over_the_same_transitions(tmp_path, counts, capacity, series):
    before = stopped_run(tmp_path, counts, capacity)
    for shards in series:
        assert resumed_run(tmp_path, shards, capacity) == before


@pytest.mark.parametrize("shards", [1, 2, 3, 8])
def test_unevenly_filled_shards_lose_nothing(tmp_path, shards):
    before = stopped_run(tmp_path, [2450, 1000, 150], 3000)
    assert resumed_run(tmp_path, shards, 3000).items() >= before.items()


def test_a_folder_with_more_than_its_shard_can_hold_loses_nothing(tmp_path):
    before = stopped_run(tmp_path, [3000], 3000)
    (tmp_path / "shard-1").mkdir()
    for file in sorted((tmp_path / "shard-0").iterdir())[-2:]:
        file.rename(tmp_path / "shard-1" / file.name)
    assert resumed_run(tmp_path, 2, 3000) == before


def test_shards_that_rounded_up_give_up_only_what_does_not_fit(tmp_path):
    before = stopped_run(tmp_path, [500] * 3, 1000)
    after = resumed_run(tmp_path, 1, 1000)
    assert (len(before), len(after)) == (1002, 1000)
    assert before.keys() - after.keys() < {166, 10_166, 20_166}


@pytest.mark.parametrize("counts", [[1450, 1300, 1650], [500, 550, 500], [4000]])
def test_nothing_moves_without_need(tmp_path, counts):
    stopped_run(tmp_path, counts, 3000)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    deal(tmp_path, len(counts), 3000)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


class Killed(BaseException):
    pass


def deal_until_killed(root, shards, capacity, changes):
    """Whether it needed more than this many changes to the disk. No clean-up gets through."""
    calls = itertools.count()

    def mortal(change):
        def call(*arguments, **options):
            if next(calls) >= changes:
                raise Killed
            return change(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: None)  # for speed
        for name in ("mkdir", "rename", "replace", "rmdir", "unlink"):
            patch.setattr(os, name, mortal(getattr(os, name)))
        try:
            deal(root, shards, capacity)
        except Killed:
            return True
    return False


def test_a_kill_at_any_point_of_the_deal_loses_nothing(tmp_path):
    before = stopped_run(tmp_path / "stopped", [850, 700], 1200)
    for changes in itertools.count():
        root = shutil.copytree(tmp_path / "stopped", tmp_path / str(changes))
        if not deal_until_killed(root, 3, 1200, changes):
            break
        deal_until_killed(root, 3, 1200, changes % 7)  # and once more, while it recovers
        assert resumed_run(root, 1 + changes % 4, 1200) == before
    assert changes > 30


@pytest.mark.parametrize("at", [5, 30, 2000, -3])
def test_damage_is_still_reported_after_a_deal(tmp_path, at):
    before = stopped_run(tmp_path, [600], 600)
    victim = min(tmp_path.glob("*/*.segments"))
    data = bytearray(victim.read_bytes())
    data[at] ^= 0xFF
    victim.write_bytes(data)
    shards = [filled(folder, 0, capacity=600, shards=7) for folder in deal(tmp_path, 7, 600)]
    after = {number: p for shard in shards for number, p in contents(shard).items()}
    assert len(after) >= 300
    assert after.items() < before.items()
    assert any("is damaged" in event for shard in shards for event in shard.report().events)


def test_a_full_run_of_images_resumes_with_more_shards(train):
    small = {"capacity": 400, "warmup": 400, "samples_per_insert": 0.5, "hidden": (8,)}
    run = train("pong", steps=400, envs_per_actor=2, **small)

    def stored():
        spec, paths = run.spec(), run.path.glob("replay/*/*.segments")
        segments = [message.segment for path in paths for message in read_chunk(path, spec)]
        return sorted(o.tobytes() for segment in segments for o in decode(segment, spec)[1])

    before = stored()
    deal(run.path / "replay", 7, 400)
    assert stored() == before
    status = qfleet.resume(run, steps=402, shards=12, progress=False).status()
    assert 400 <= status["replay_size"] <= 402
    assert not status["events"]
