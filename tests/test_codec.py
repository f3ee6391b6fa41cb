import numpy as np
import pytest

from probes import decode, plan_for, segment_of_play
from qfleet_core.data import codec
from qfleet_core.data.transitions import END, Transitions


def round_trip(frames, row_bytes):
    data, offsets, keys = codec.encode(frames, row_bytes)
    padded = np.frombuffer(data.tobytes() + END, np.uint8)
    for i, expected in enumerate(frames):
        frame = np.full(frames.shape[1] + codec.PADDING, 0xAB, np.uint8)
        at = offsets[keys[i]]
        for _ in range(keys[i], i + 1):
            at = codec.decode_next(padded, at, offsets[i + 1], frame, row_bytes)
        assert at == offsets[i + 1]
        np.testing.assert_array_equal(frame[: -codec.PADDING], expected)
    return len(data)


@pytest.mark.parametrize("seed", range(40))
def test_any_frames_come_back_exactly(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 7, 65, 71, 1000, 7056, 30_001]))
    frames = np.zeros((40, size), np.uint8)
    frames[0] = rng.integers(256, size=size) * (rng.random(size) < rng.choice([0, 0.02, 1]))
    for i in range(1, len(frames)):
        changed = rng.random(size) < rng.choice([0, 1e-4, 0.01, 0.3, 1])
        changed[[0, -1]] = rng.random(2) < 0.5
        frames[i] = np.where(changed, rng.integers(256, size=size), frames[i - 1])
    round_trip(frames, int(rng.choice([0, 3, 8, 9, 84])))


def test_noise_grows_by_its_headers_only():
    frames = np.random.default_rng(0).integers(256, size=(20, 7056), dtype=np.uint8)
    assert round_trip(frames, 84) == frames.size + 20 * codec.HEADER


def test_atari_shrinks_tenfold():
    plan = plan_for("seaquest")
    assert len(segment_of_play(plan, 256).frames) < 256 * plan.spec.frame_bytes / 10


def test_a_damaged_segment_is_refused_or_safe_to_decode():
    plan, rng = plan_for("seaquest"), np.random.default_rng(0)
    segment, refused = segment_of_play(plan, 24), 0
    for _ in range(2000):
        rows, frames = segment.rows.copy(), np.frombuffer(segment.frames, np.uint8).copy()
        victim = rows.view(np.uint8) if rng.random() < 0.3 else frames
        victim[rng.integers(len(victim), size=3)] = rng.integers(256, size=3)
        length = rng.integers(len(frames)) if rng.random() < 0.1 else len(frames)
        damaged = Transitions(rows, frames[:length].tobytes())
        try:
            damaged.check(plan.spec)
        except ValueError:
            refused += 1
        else:
            decode(damaged, plan.spec)
    assert 500 < refused < 2000
