"""Feature maps that last from one step to the next, so that only what has changed is computed.

Little of a screen changes in a step. A layer therefore gathers the windows that hold a changed
pixel, hands those to its operator, and scatters the results. That gives the same bytes as a whole
pass, whatever the images are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from qfleet_actors.int8.runtime import Operator
from qfleet_core.kernels.compiling import compiled, inlined
from qfleet_core.kernels.unaligned import copy_bytes, load_word

_CHUNK_BYTES = 2**19  # of windows at a time, so that they stay near the processor
_MARKS = 62  # bits that tell where a row has changed
_VECTOR = 32  # bytes that one instruction copies


class Window(NamedTuple):
    height: int = 1
    width: int = 1
    stride_down: int = 1
    stride_across: int = 1
    pad_top: int = 0
    pad_left: int = 0
    padding: int = 0  # the byte that lies beyond the edges


class FeatureMap:
    def __init__(self, batch: int, channels: int, height: int, width: int) -> None:
        self.values = np.zeros((batch, height, width, channels), np.uint8)
        # For each row, a bit for each pixel, or for each few pixels of a wide map.
        self.changed = np.zeros((batch, height), np.int64)

    def update(self, values: np.ndarray) -> None:
        _update(values.reshape(self.values.shape), self.values, self.changed)


class Work(NamedTuple):
    """What a layer computes, in two forms that give the same bytes."""

    on_windows: Operator  # each source's [1, n, 1, bytes of a window] -> n results
    on_maps: Operator | None
    break_even: float  # the share of results from which whole maps are faster


class Layer:
    def __init__(
        self, work: Work, sources: Sequence[FeatureMap], window: Window, out: FeatureMap
    ) -> None:
        self._work, self._sources, self._out = work, sources, out
        self._window = np.array(window)
        batch, height, width, _ = out.values.shape
        self._widths = (sources[0].values.shape[2], width)
        self._many = work.break_even * batch * height * width
        self._window_bytes = window.height * window.width * sources[0].values.shape[3]
        self._fresh = True

    def __call__(self) -> None:
        work, out, changed = self._work, self._out, self._sources[0].changed
        for other in self._sources[1:]:
            changed = changed | other.changed
        runs, count = _touched(changed, self._window, self._fresh, *self._widths, out.changed)
        self._fresh = False
        if work.on_maps and count >= self._many:
            out.values = work.on_maps(*(source.values for source in self._sources))
        elif count:
            size = max(1, len(runs) * _CHUNK_BYTES // (count * self._window_bytes))
            for start in range(0, len(runs), size):
                chunk = runs[start : start + size]
                windows = [_gather(source.values, self._window, chunk) for source in self._sources]
                _scatter(work.on_windows(*windows), chunk, out.values)


@inlined
def _pixels_a_mark(width: int) -> int:
    return (width + _MARKS - 1) // _MARKS


@compiled
def _update(new: np.ndarray, values: np.ndarray, changed: np.ndarray) -> None:
    _, _, width, channels = values.shape
    marks, row_bytes = changed.reshape(-1), width * channels
    mark_bytes = _pixels_a_mark(width) * channels
    # The marks that each word of a row sets. The last word overlaps the one before it.
    starts = np.minimum(np.arange(0, row_bytes, 8), row_bytes - 8)
    bits = (2 << (starts + 7) // mark_bytes) - (1 << starts // mark_bytes)
    for row in range(len(marks)):
        start, found = row * row_bytes, 0
        if row_bytes < 8:
            found = (1 << width) - 1
        else:
            for word in range(len(starts) - 1):
                at = start + 8 * word
                found |= bits[word] if load_word(new, at) != load_word(values, at) else 0
            at = start + row_bytes - 8
            found |= bits[-1] if load_word(new, at) != load_word(values, at) else 0
        if found:
            copy_bytes(values, start, new, start, row_bytes)
        marks[row] = found


@compiled
def _touched(
    changed: np.ndarray,
    window: np.ndarray,
    everything: bool,
    in_width: int,
    out_width: int,
    marks: np.ndarray,
) -> tuple[np.ndarray, int]:
    """Mark the results whose window holds a change.

    Returns them as runs of (image, y, first x, stop x), and their number.
    """
    height, width, down, across, pad_top, pad_left, _ = window
    in_group, out_group = _pixels_a_mark(in_width), _pixels_a_mark(out_width)
    runs = np.empty((marks.size * min(out_width, _MARKS // 2), 4), np.int32)
    count = found = 0
    for image in range(len(marks)):
        for y in range(marks.shape[1]):
            top, bits = y * down - pad_top, 1 if everything else 0
            for row in range(max(top, 0), min(top + height, changed.shape[1])):
                bits |= changed[image, row]
            marks[image, y] = reached = 0
            while bits:
                carried = bits + (bits & -bits)  # clears the lowest run of ones, and marks its end
                begins, ends = trailing_zeros(bits) * in_group, trailing_zeros(carried) * in_group
                bits &= carried
                first = max(reached, (begins + pad_left - width) // across + 1)
                stop = min(out_width, (ends - 1 + pad_left) // across + 1)
                if everything:
                    first, stop, bits = 0, out_width, 0
                if first < stop:
                    runs[count, 0], runs[count, 1], runs[count, 2], runs[count, 3] = (
                        image,
                        y,
                        first,
                        stop,
                    )
                    marks[image, y] |= (2 << (stop - 1) // out_group) - (1 << first // out_group)
                    count, found, reached = count + 1, found + stop - first, stop
    return runs[:count], found


@compiled
def _gather(values: np.ndarray, window: np.ndarray, runs: np.ndarray) -> np.ndarray:
    height, width, down, across, pad_top, pad_left, padding = window
    _, in_height, in_width, channels = values.shape
    count, piece = (runs[:, 3] - runs[:, 2]).sum(), width * channels
    windows = np.empty(count * height * piece + _VECTOR, np.uint8)
    # The rows under a run, with their padding, so that no window has an edge to care about.
    line = (in_width + 2 * pad_left) * channels
    strip = np.full(height * line + _VECTOR, padding, np.uint8)
    blank = np.full(line, padding, np.uint8)
    to = 0
    for run in range(len(runs)):
        image, y, first, stop = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        left = min(in_width, max(0, first * across - pad_left))
        length = max(0, min(in_width, (stop - 1) * across - pad_left + width) - left) * channels
        for row in range(height):
            source, at = y * down - pad_top + row, row * line + (pad_left + left) * channels
            start = ((image * in_height + source) * in_width + left) * channels
            if 0 <= source < in_height:
                copy_bytes(strip, at, values, start, length)
            else:
                copy_bytes(strip, at, blank, 0, length)
        if height == 1 and width == across:
            copy_bytes(windows, to, strip, first * piece, (stop - first) * piece)
            to += (stop - first) * piece
            continue
        for x in range(first, stop):
            for row in range(height):
                at = row * line + x * across * channels
                if piece <= _VECTOR:  # what it copies too much, the next piece overwrites
                    copy_bytes(windows, to, strip, at, _VECTOR)
                else:
                    copy_bytes(windows, to, strip, at, piece)
                to += piece
    return windows[:to].reshape(1, count, 1, height * piece)


@compiled
def _scatter(results: np.ndarray, runs: np.ndarray, values: np.ndarray) -> None:
    _, height, width, channels = values.shape
    at = 0
    for run in range(len(runs)):
        image, y, first, stop = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        length = (stop - first) * channels
        copy_bytes(values, ((image * height + y) * width + first) * channels, results, at, length)
        at += length
