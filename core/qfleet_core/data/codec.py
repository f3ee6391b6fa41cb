"""Lossless compression for runs of frames, built to be decoded a few frames at a time.

Few bytes change from one frame to the next, so a frame is stored as patches: up to 8 bytes each,
XORed onto the frame before. A key frame patches the row above in place of the frame before, so
decoding can start there. A frame that patches would not shrink is stored raw, and is a key too.

    frame  = header:u32 (raw bytes | token:u16 * patches, then the patches' bytes)
    header = patches << 2 | kind
    token  = bytes skipped since the last patch's 8 << 3 | length - 1
"""

import numpy as np
from numba.cpython.unsafe.numbers import leading_zeros, trailing_zeros

from qfleet_core.kernels.compiling import compiled, inlined
from qfleet_core.kernels.unaligned import copy_bytes, load_word, store_word

RAW, KEY, DELTA = range(3)
KEY_EVERY = 16  # more saves memory, fewer saves decoding
HEADER = 4
PADDING = 8  # encoded data ends in this many spare bytes, so whole words can be read anywhere
_MAX_SKIP = 2**13 - 1


@compiled
def encode(frames: np.ndarray, row_bytes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compress uint8 [n, size].

    Returns the bytes, the n + 1 offsets between frames, and each frame's latest key frame.
    """
    count, size = frames.shape
    data = np.empty(count * (HEADER + size) + size + 2 * PADDING, np.uint8)
    offsets = np.zeros(count + 1, np.int64)
    keys = np.zeros(count, np.int64)
    change = np.zeros(size + PADDING, np.uint8)
    payload = np.empty(size + 2 * PADDING, np.uint8)
    for i in range(count):
        frame = frames[i]
        kind = DELTA if i > 0 and i - keys[i - 1] < KEY_EVERY else KEY
        if kind == DELTA:
            _xor(change, frame, frames[i - 1])
        else:
            copy_bytes(change, 0, frame, 0, size)
            if row_bytes >= 8:
                _xor(change[row_bytes:], frame[row_bytes:], frame)
        body = offsets[i] + HEADER
        patches, length = _find_patches(change, size, data[body:], payload)
        # Tiny frames stay raw, because then each can be read alone.
        if size <= 64 or 2 * patches + length >= size:
            kind, patches, length = RAW, 0, size
            copy_bytes(data, body, frame, 0, size)
        else:
            copy_bytes(data, body + 2 * patches, payload, 0, length)
        for byte in range(HEADER):
            data[offsets[i] + byte] = (patches << 2 | kind) >> 8 * byte & 0xFF
        offsets[i + 1] = body + 2 * patches + length
        keys[i] = keys[i - 1] if kind == DELTA else i
    return data[: offsets[count]], offsets, keys


@inlined
def _xor(out: np.ndarray, a: np.ndarray, b: np.ndarray) -> None:
    for i in range(len(a)):
        out[i] = a[i] ^ b[i]


@compiled
def _find_patches(
    change: np.ndarray, size: int, tokens: np.ndarray, payload: np.ndarray
) -> tuple[int, int]:
    patches = length = at = covered = 0
    while at < size:
        word = load_word(change, at)
        if word == 0 and at - covered < _MAX_SKIP - 16:
            at += 8
            continue
        used = 1  # an empty patch bridges a gap that is too long for one token
        if word:
            at += trailing_zeros(word) >> 3
            word = load_word(change, at)
            used = 8 - (leading_zeros(word) >> 3)
        store_word(tokens, 2 * patches, (at - covered) << 3 | used - 1)
        store_word(payload, length, word)
        patches += 1
        length += used
        at += 8
        covered = at
    return patches, length


@inlined
def decode_next(data: np.ndarray, at: int, stop: int, frame: np.ndarray, row_bytes: int) -> int:
    """Turn `frame` into the frame encoded at `at`, and return where the next one starts.

    Both arrays end in PADDING spare bytes. Data that would reach outside them is a ValueError.
    """
    size = len(frame) - PADDING
    header = load_word(data, at) & 0xFFFFFFFF
    kind, tokens = header & 3, at + HEADER
    at = payload = tokens + (size if kind == RAW else 2 * (header >> 2))
    if at > stop or kind > DELTA:
        raise ValueError("a frame is cut short or of no known kind")
    if kind == RAW:
        copy_bytes(frame, 0, data, tokens, size)
        return at
    if kind == KEY:
        frame[:] = 0
    position = 0
    for token_at in range(tokens, payload, 2):
        token = load_word(data, token_at) & 0xFFFF
        position += token >> 3
        used = (token & 7) + 1
        if position >= size or at + used > stop:
            raise ValueError("a patch lies outside its frame")
        patch = load_word(data, at) & ~(-256 << 8 * (used - 1))
        store_word(frame, position, load_word(frame, position) ^ patch)
        position += 8
        at += used
    if kind == KEY and row_bytes >= 8:
        for position in range(row_bytes, size, 8):
            above = load_word(frame, position - row_bytes)
            store_word(frame, position, load_word(frame, position) ^ above)
    return at
