"""Transitions with their compressed frames.

Those that an actor sends together are a segment. Those that the learner samples together, for
several minibatches, are a draw.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from qfleet_core.data import codec
from qfleet_core.data.spec import Spec
from qfleet_core.errors import QfleetError
from qfleet_core.kernels.compiling import compiled
from qfleet_core.kernels.unaligned import copy_bytes, load_word

# `frames[start:stop]` begins at a key frame. The observation's stack comes `skip` frames later,
# and the next observation's `steps` frames after that.
ROW = np.dtype(
    [
        ("start", "<u4"),
        ("stop", "<u4"),
        ("reward", "<f4"),  # discounted sum over `steps` steps
        ("discount", "<f4"),  # gamma ** steps, or 0 after a terminal
        ("action", "<u2"),
        ("skip", "u1"),
        ("steps", "u1"),
    ]
)
END = bytes(codec.PADDING)


@dataclass(frozen=True)
class Transitions:
    """Immutable and self-contained: no row refers to anything outside `frames`."""

    rows: np.ndarray
    frames: bytes | memoryview  # ends in END

    def __post_init__(self) -> None:
        if len(self.frames) >= 2**32:  # a row's offsets have 32 bits
            raise QfleetError(
                f"{len(self):,} transitions at once take over 4 GiB. "
                "Lower batch_size, n_step or envs_per_actor."
            )

    def __len__(self) -> int:
        return len(self.rows)

    @staticmethod
    def join(parts: Sequence[tuple[np.ndarray, Any]]) -> Transitions:
        """From pairs of rows and the frame bytes that they point into."""
        rows = np.concatenate([rows for rows, _ in parts], dtype=ROW)
        starts = np.cumsum([0] + [len(frames) for _, frames in parts[:-1]], dtype=np.uint32)
        shift = starts.repeat([len(rows) for rows, _ in parts])
        rows["start"] += shift
        rows["stop"] += shift
        return Transitions(rows, b"".join([*(frames for _, frames in parts), END]))

    def part(self, which: slice) -> Transitions:
        """Some of the rows, with only the stretch of frames that they need."""
        rows = self.rows[which].copy()
        start, stop = rows["start"].min(), rows["stop"].max()
        rows["start"] -= start
        rows["stop"] -= start
        return Transitions.join([(rows, self.frames[start:stop])])

    def decode(
        self, spec: Spec, which: slice, places: np.ndarray, out: np.ndarray, next_out: np.ndarray
    ) -> None:
        """Write the observations of `rows[which]` to `out[places]` and `next_out[places]`."""
        shape = (len(out), spec.observation_bytes)
        _decode(
            self.rows[which],
            np.frombuffer(self.frames, np.uint8),
            spec.stack,
            spec.row_bytes,
            places,
            out.view(np.uint8).reshape(shape),
            next_out.view(np.uint8).reshape(shape),
        )

    def check(self, spec: Spec) -> None:
        """Raise ValueError unless every row can be decoded and learned from."""
        frames = np.frombuffer(self.frames, np.uint8)
        _check(self.rows, frames, spec.stack, spec.frame_bytes, spec.actions)


def load_kernels() -> None:
    """Numba's first call takes a third of a second. Roles can pay that side by side, up front."""
    codec.encode(np.zeros((1, 1), np.uint8), 0)


@compiled
def _decode(
    rows: np.ndarray,
    data: np.ndarray,
    stack: int,
    row_bytes: int,
    places: np.ndarray,
    out: np.ndarray,
    next_out: np.ndarray,
) -> None:
    size = out.shape[1] // stack
    frame = np.zeros(size + codec.PADDING, np.uint8)
    for i, row in enumerate(rows):
        at, stop, steps = np.int64(row.start), np.int64(row.stop), np.int64(row.steps)
        if not at <= stop <= len(data) - codec.PADDING:
            raise ValueError("a row lies outside its frames")
        observation, next_observation = out[places[i]], next_out[places[i]]
        for t in range(-np.int64(row.skip), steps + stack):
            at = codec.decode_next(data, at, stop, frame, row_bytes)
            if 0 <= t < stack:
                copy_bytes(observation, t * size, frame, 0, size)
            if t >= steps:
                copy_bytes(next_observation, (t - steps) * size, frame, 0, size)


@compiled
def _check(rows: np.ndarray, data: np.ndarray, stack: int, size: int, actions: int) -> None:
    frame = np.zeros(size + codec.PADDING, np.uint8)
    offsets = [0]
    while offsets[-1] < len(data) - codec.PADDING:
        offsets.append(codec.decode_next(data, offsets[-1], len(data) - codec.PADDING, frame, 0))
    bounds = np.array(offsets)
    for row in rows:
        first = np.searchsorted(bounds, row.start)
        last = first + np.int64(row.skip) + np.int64(row.steps) + stack
        if last >= len(bounds) or bounds[first] != row.start or bounds[last] != row.stop:
            raise ValueError("a row does not match its frames")
        if load_word(data, bounds[first]) & 3 == codec.DELTA:
            raise ValueError("a row does not start at a key frame")
        if row.action >= actions or not np.isfinite(row.reward) or not 0 <= row.discount <= 1:
            raise ValueError("a row's action, reward or discount is out of range")
