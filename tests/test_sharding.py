"""Several shards behave as one buffer, under one replay ratio."""

import numpy as np
import pytest
from scipy import stats

from probes import NUMBERS, make_shard, numbers, serve
from qfleet_core.roles import Directive
from qfleet_core.settings.config import Config
from qfleet_learner.prefetcher import Prefetcher
from qfleet_replay.limiter import Limiter
from qfleet_replay.reader import Reader
from qfleet_replay.transport import LocalLinks, LocalPort
from qfleet_replay.writer import Writer


def connected_reader(ports, shards):
    reader = Reader(LocalLinks(), len(ports), np.random.default_rng(0))
    reader.connect(ports)
    reader.poll()
    serve(*shards)
    reader.poll()
    return reader


def draw_from(reader, shards, size):
    reader.order(size)
    serve(*shards)
    reader.poll()
    return reader.collect()


@pytest.mark.parametrize("alpha", [0, 1])
def test_draws_and_weights_match_one_buffer(alpha):
    ports = [LocalPort() for _ in range(4)]  # the last stays empty
    shards = [make_shard(port, seed, alpha=alpha) for seed, port in enumerate(ports)]
    priorities = np.concatenate([np.full(40, 0.05), [30, 60], np.linspace(0.5, 2, 8)])
    for shard, (first, stop) in zip(shards, [(0, 40), (40, 42), (42, 50)], strict=False):
        shard.table.insert(numbers(first, stop - first), priorities[first:stop])
    draw = draw_from(connected_reader(ports, shards), shards, 60_000)
    observations = np.empty((2, len(draw), 1), np.float32)
    draw.decode(NUMBERS, 0, *observations)
    items = observations[0, :, 0].astype(int)
    chances = priorities**alpha / (priorities**alpha).sum()

    np.testing.assert_array_equal(items, draw.rows["reward"])
    for part in (items, items[:15_000]):  # any batch of a draw is as good as the whole
        assert stats.chisquare(np.bincount(part, minlength=50), chances * len(part)).pvalue > 0.001
    weights = (50 * chances[items].reshape(-1, 100)) ** -0.4
    np.testing.assert_allclose(
        draw.weights(0.4, 100), weights / weights.max(1, keepdims=True), 1e-5
    )


def test_priorities_find_their_own_shard_and_item():
    ports = [LocalPort(), LocalPort()]
    shards = [make_shard(port, seed) for seed, port in enumerate(ports)]
    for i, shard in enumerate(shards):
        shard.table.insert(numbers(10 * i, 10), None)
    reader = connected_reader(ports, shards)
    draw = draw_from(reader, shards, 500)
    reader.reprioritize(draw, 100 + draw.rows["reward"])
    serve(*shards)
    held = np.concatenate([shard.table.priorities(0, 10) for shard in shards])
    np.testing.assert_allclose(held, 100 + np.arange(20))


@pytest.mark.parametrize("restarted", [False, True])
def test_a_priority_after_eviction_or_a_restart_is_dropped_and_counted(restarted):
    port = LocalPort()
    shard = make_shard(port, capacity=8)
    shard.table.insert(numbers(0, 8), None)
    reader = connected_reader([port], [shard])
    draw = draw_from(reader, [shard], 5)
    shard = make_shard(port, capacity=8) if restarted else shard
    shard.table.insert(numbers(8, 8), np.ones(8))
    reader.reprioritize(draw, np.full(5, 77.0))
    serve(shard)
    assert shard.report().counters["late_priorities"] == 5
    assert shard.table.mass == 8


@pytest.mark.parametrize("seed", range(5))
def test_the_limiter_equals_a_jar_of_tokens(seed):
    rng = np.random.default_rng(seed)
    ratio, warmup, batch = rng.choice([0.25, 1, 8]), int(rng.integers(50)), int(rng.integers(1, 33))
    limiter, jar, inserts, samples = Limiter(ratio, warmup, batch), 0.0, 0, 0
    for _ in range(2000):
        assert limiter.batches_owed(inserts, samples) == jar // batch
        assert limiter.actors_may_go(inserts, samples) == (jar < batch)
        if jar >= batch and rng.random() < 0.3:
            jar, samples = jar - batch, samples + batch
        else:
            inserts += 1
            jar += ratio * (inserts > warmup)


@pytest.mark.parametrize(
    ("actors", "shard_count", "ratio", "segment"),
    [(1, 1, 8, 1), (2, 3, 0.5, 4), (8, 2, 4, 8), (32, 4, 2, 2), (1, 4, 32, 16)],
)
def test_the_ratio_holds_in_any_order_of_events(actors, shard_count, ratio, segment):
    rng, settings = np.random.default_rng(actors), {"samples_per_insert": ratio, "warmup": 100}
    ports = [LocalPort() for _ in range(shard_count)]
    shards = [make_shard(port, **settings) for port in ports]
    writers = [Writer(LocalLinks(), i) for i in range(actors)]
    reader = connected_reader(ports, shards)
    prefetcher = Prefetcher(Config(env="", batch_size=16, **settings), NUMBERS, reader)
    piece, inserts, samples = numbers(0, segment), 0, 0
    in_flight = ratio * actors * segment + 2 * 16 * 16 + 16  # segments, and draws on order
    for writer in writers:
        writer.connect(ports)
    for _ in range(60):
        speeds = rng.dirichlet([0.3] * 3)  # at times one side all but stops
        for side in rng.choice(3, size=200, p=speeds):
            if side == 0 and (writer := writers[rng.integers(actors)]).has_credit():
                writer.send(piece, None)
                inserts += segment
            elif side == 1:
                shards[rng.integers(shard_count)].step()
            elif side == 2 and (draw := prefetcher.next(samples)):
                samples += len(draw)
            assert 0 <= ratio * max(0, inserts - 100) - samples <= in_flight
    assert inserts > 150
    for _ in range(400):  # with no new inserts the debt is paid, and every actor is let go
        serve(*shards)
        samples += len(prefetcher.next(samples) or ())
    assert ratio * (inserts - 100) - samples < 16
    assert all(writer.has_credit() for writer in writers)


def test_the_learners_debt_does_not_grow_with_the_fleet_even_as_it_leaves():
    settings, ports = (
        {"samples_per_insert": 8, "warmup": 0, "shards": 2},
        [LocalPort(), LocalPort()],
    )
    shards = [make_shard(port, **settings) for port in ports]
    reader = connected_reader(ports, shards)
    prefetcher, samples = Prefetcher(Config(env="", batch_size=64, **settings), NUMBERS, reader), 0
    for i in range(2000):
        writer = Writer(LocalLinks(), i)
        writer.connect(ports)
        writer.send(numbers(0, 10), None)
        writer.send(numbers(0, 10), None, last=True)
        serve(*shards)
        assert writer.delivered()  # so it may go at once
    reader.refresh()
    while (draw := prefetcher.next(samples)) or prefetcher.waiting_for() == "replay":
        samples += len(draw or ())
        serve(*shards)
        assert 8 * sum(shard.level.inserts for shard in shards) - samples < 12_000
    assert (reader.inserts, samples) == (40_000, 8 * 40_000)


def test_a_shard_that_finishes_keeps_what_is_still_queued():
    port = LocalPort()
    shard, writer = make_shard(port, samples_per_insert=4096), Writer(LocalLinks())
    writer.connect([port])
    for _ in range(3):
        writer.send(numbers(0, 10), None, last=True)
    serve(shard)
    assert (shard.level.size, shard.level.queued) == (10, 2)
    shard.direct(Directive(finish=True))
    serve(shard)
    assert (shard.level.size, shard.report().done) == (30, True)
