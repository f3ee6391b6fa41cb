"""cpprb's prioritised buffer: in the caller's process, with frames not compressed."""

import numpy as np
from cpprb import PrioritizedReplayBuffer
from meter import Figures, per_cpu_second, resident_bytes, run_task
from replay_work import ALPHA, BATCH, STACK, WINDOW, load_recording, new_priorities

ADD_AT_ONCE = 256


def replay(recording: str, transitions: int, seconds: float) -> Figures:
    frames, outcomes = load_recording(recording)
    empty = resident_bytes()
    buffer = PrioritizedReplayBuffer(
        transitions,
        {
            "frames": {"shape": (*frames.shape[1:], WINDOW), "dtype": np.uint8},
            "outcome": {"shape": outcomes.shape[1], "dtype": np.float32},
        },
        # Overlaps neighbouring windows in memory, so that each frame is stored once.
        stack_compress="frames",
        alpha=ALPHA,
    )
    for start in range(0, transitions, ADD_AT_ONCE):
        stop = min(start + ADD_AT_ONCE, transitions)
        run = frames.take(range(start, stop + WINDOW - 1), axis=0, mode="wrap")
        buffer.add(
            frames=np.lib.stride_tricks.sliding_window_view(run, WINDOW, axis=0),
            outcome=outcomes.take(np.arange(start, stop) + STACK - 1, axis=0, mode="wrap"),
        )
    growth = resident_bytes() - empty
    rng = np.random.default_rng(0)

    def work() -> int:
        batch = buffer.sample(BATCH)
        buffer.update_priorities(batch["indexes"], new_priorities(rng))
        return BATCH

    return {
        "samples_per_cpu_second": per_cpu_second(work, seconds),
        "bytes_per_transition": growth / transitions,
    }


if __name__ == "__main__":
    run_task(replay)
