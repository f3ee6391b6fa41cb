"""Atari's screen as the network sees it: grey, the maximum of two frames, 84 x 84.

Little of the screen changes in a step, so only what changed is converted and resized. The result
is that of `getScreenGrayscale`, `np.maximum` and OpenCV's area resize.
"""

import math

import numpy as np
from ale_py import ALEInterface

from qfleet_core.kernels.compiling import compiled
from qfleet_core.kernels.unaligned import load_word, store_word

SIDE = 84
_UNSEEN = 255  # palette indices are even
_TAPS = 4


class Screen:
    def __init__(self, ale: ALEInterface) -> None:
        self._ale = ale
        height, width = ale.getScreenDims()
        self._grabbed = np.empty((height, width), np.uint8)
        self._palette = np.full(256, -1, np.int16)  # ALE does not tell it, so it is learned
        self._indices = np.full((2, height * width), _UNSEEN, np.uint8)
        self._grey = np.zeros((2, height, width), np.uint8)
        self._stale = np.zeros(height, np.int64)  # a bit for each 8 pixels of a row
        self._axes = (*_area_weights(height), *_area_weights(width))
        self._frame = np.zeros((SIDE, SIDE), np.uint8)

    def grab(self, slot: int) -> None:
        """Take the emulator's screen as one of the two frames."""
        self._ale.getScreen(self._grabbed)
        while not _absorb(
            self._grabbed, self._palette, self._indices, self._grey, slot, self._stale
        ):
            self._palette[self._grabbed] = self._ale.getScreenGrayscale()

    def frame(self) -> np.ndarray:
        _resize(self._grey, self._stale, *self._axes, self._frame)
        return self._frame.copy()


def _area_weights(size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each output pixel: its first and last input pixel, and the share of each it covers."""
    scale = size / SIDE
    spans = np.zeros((SIDE, 2), np.uint64)
    weights = np.zeros((SIDE, _TAPS), np.float32)
    for i in range(SIDE):
        start, stop = i * scale, (i + 1) * scale
        first, last = math.floor(start + 1e-3), math.ceil(stop - 1e-3) - 1
        spans[i] = first, last
        for tap, pixel in enumerate(range(first, last + 1)):
            weights[i, tap] = (min(pixel + 1, stop) - max(pixel, start)) / scale
    return spans, weights


@compiled
def _absorb(
    screen: np.ndarray,
    palette: np.ndarray,
    both_indices: np.ndarray,
    both_greys: np.ndarray,
    slot: int,
    stale: np.ndarray,
) -> bool:
    """Convert what changed to grey. False if the palette lacks a colour."""
    height, width = screen.shape
    indices, grey = both_indices[slot], both_greys[slot]
    for y in range(height):
        changed = 0
        for at in range(y * width, (y + 1) * width, 8):
            changed |= load_word(screen, at) ^ load_word(indices, at)
        if not changed:
            continue
        for group in range(width // 8):
            at = y * width + 8 * group
            word = load_word(screen, at)
            if word != load_word(indices, at):
                greys = np.int64(0)
                for shift in range(0, 64, 8):
                    shade = np.int64(palette[word >> shift & 0xFF])
                    if shade < 0:
                        return False
                    greys |= shade << shift
                store_word(grey, at, greys)
                store_word(indices, at, word)
                stale[y] |= 1 << group
    return True


@compiled
def _resize(
    grey: np.ndarray,
    stale: np.ndarray,
    row_spans: np.ndarray,
    row_weights: np.ndarray,
    column_spans: np.ndarray,
    column_weights: np.ndarray,
    frame: np.ndarray,
) -> None:
    one = np.uint64(1)
    for row in range(SIDE):
        top, bottom = row_spans[row, 0], row_spans[row, 1]
        groups = 0
        for y in range(top, bottom + one):
            groups |= stale[y]
        if not groups:
            continue
        for column in range(SIDE):
            left, right = column_spans[column, 0], column_spans[column, 1]
            if not (groups >> np.int64(left >> 3) | groups >> np.int64(right >> 3)) & 1:
                continue
            total = np.float32(0)  # OpenCV's order of float32 sums, so ties round alike
            for y in range(top, bottom + one):
                line = np.float32(0)
                for x in range(left, right + one):
                    shade = np.float32(max(grey[0, y, x], grey[1, y, x]))
                    line += shade * column_weights[column, x - left]
                total += line * row_weights[row, y - top]
            frame[row, column] = np.uint8(np.rint(total))
    stale[:] = 0
