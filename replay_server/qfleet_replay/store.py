"""The newest transitions, with their frames still compressed."""

import numpy as np

from qfleet_core.data.transitions import END, ROW, Transitions


class Store:
    """A transition's key is its place in the order of arrival, so no key is used twice.

    Rows leave one by one, oldest first. A segment's frames are never changed, and leave with its
    last row.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.next_key = 0
        self._rows = np.zeros(capacity, ROW)
        self._segment_of = np.zeros(capacity, np.int64)
        self._frames: dict[int, bytes | memoryview] = {}
        self._next_segment = 0
        self._frame_bytes = 0

    def __len__(self) -> int:
        return min(self.next_key, self.capacity)

    @property
    def oldest_key(self) -> int:
        return self.next_key - len(self)

    @property
    def nbytes(self) -> int:
        return self._frame_bytes + len(self) * (self._rows.itemsize + self._segment_of.itemsize)

    def add(self, segment: Transitions) -> np.ndarray:
        """Returns the keys of the rows kept: the last ones, if the segment outgrows the store."""
        self.next_key += len(segment)
        rows = segment.rows[-self.capacity :]
        keys = np.arange(self.next_key - len(rows), self.next_key)
        slots = keys % self.capacity
        self._rows[slots] = rows
        self._segment_of[slots] = self._next_segment
        frames = bytes(segment.frames)
        # A short clip is quicker to copy than to view.
        long_clips = len(frames) > 64 * len(segment)
        self._frames[self._next_segment] = memoryview(frames) if long_clips else frames
        self._frame_bytes += len(segment.frames)
        self._next_segment += 1
        oldest_needed = self._segment_of[self.oldest_key % self.capacity]
        for unused in range(self._next_segment - len(self._frames), oldest_needed):
            self._frame_bytes -= len(self._frames.pop(unused))
        return keys

    def keys_in(self, slots: np.ndarray) -> np.ndarray:
        return self.oldest_key + (slots - self.oldest_key) % self.capacity

    def gather(self, slots: np.ndarray) -> Transitions:
        """These transitions, with only the frames that they need."""
        rows = self._rows.take(slots)
        spans = zip(
            self._segment_of[slots].tolist(),
            rows["start"].tolist(),
            rows["stop"].tolist(),
            strict=True,
        )
        clips = [self._frames[segment][start:stop] for segment, start, stop in spans]
        lengths = rows["stop"] - rows["start"]
        rows["stop"] = lengths.cumsum()
        rows["start"] = rows["stop"] - lengths
        return Transitions(rows, b"".join([*clips, END]))
