"""The files of a journal.

`NAME.segments` is a run of entries, each an Insert message behind its two lengths and a CRC-32.
`NAME.priorities` holds recent priorities, as float32, and their CRC-32. NAME is a number that
sorts by age. A chunk needs no other, so chunks can be shared between any number of shards.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from qfleet_core.data.spec import Spec
from qfleet_replay import protocol
from qfleet_replay.protocol import Insert

_ENTRY = struct.Struct("<III")


def chunk_path(folder: Path, stamp: int) -> Path:
    return folder / f"{stamp:020}.segments"


def priorities_path(chunk: Path) -> Path:
    return chunk.with_suffix(".priorities")


def pack_entry(message: Insert) -> bytes:
    header, frames = protocol.pack(message)
    checksum = zlib.crc32(frames, zlib.crc32(header))
    return _ENTRY.pack(len(header), len(frames), checksum) + header + frames


def read_chunk(path: Path, spec: Spec) -> Iterator[Insert]:
    """Yields the entries up to the first damaged one, which is a ValueError."""
    data = memoryview(path.read_bytes())
    while data:
        message, data = _unpack_entry(data)
        protocol.check_insert(message, spec)
        yield message


def count_transitions(path: Path) -> int:
    with path.open("rb") as file:
        return sum(length for _, _, length in _index(file))


def slice_chunk(path: Path, first: int, stop: int) -> bytes:
    """A chunk of these of its transitions. Damage is passed on, for a shard to report."""
    parts, seen, end = [], 0, 0
    with path.open("rb") as file:
        for offset, end, length in _index(file):
            if first < seen + length and seen < stop:
                file.seek(offset)
                entry = file.read(end - offset)
                whole = first <= seen and seen + length <= stop
                rows = slice(max(0, first - seen), stop - seen)
                parts.append(entry if whole else _slice_entry(entry, rows))
            seen += length
        if stop >= seen:
            file.seek(end)
            parts.append(file.read())
    return b"".join(parts)


def pack_priorities(priorities: np.ndarray) -> bytes:
    data = priorities.astype("<f4").tobytes()
    return data + zlib.crc32(data).to_bytes(4, "little")


def read_priorities(chunk: Path) -> np.ndarray:
    """Those of the chunk's first transitions: none, if the file is missing or damaged."""
    path = priorities_path(chunk)
    data = path.read_bytes() if path.exists() else b""
    intact = zlib.crc32(data[:-4]).to_bytes(4, "little") == data[-4:]
    return np.frombuffer(data[:-4] if intact else b"", "<f4")


def _unpack_entry(data: memoryview) -> tuple[Insert, memoryview]:
    """The first entry, and the bytes after it."""
    if len(data) < _ENTRY.size:
        raise ValueError("an entry is cut short")
    header_bytes, frame_bytes, checksum = _ENTRY.unpack_from(data)
    stop = _ENTRY.size + header_bytes + frame_bytes
    body = data[_ENTRY.size : stop]
    if zlib.crc32(body) != checksum:
        raise ValueError("an entry does not match its checksum")
    return _unpack_insert(body[:header_bytes], bytes(body[header_bytes:])), data[stop:]


def _unpack_insert(header: bytes | memoryview, frames: bytes) -> Insert:
    message = protocol.unpack([header, frames])
    if not isinstance(message, Insert):
        raise ValueError("an entry is no segment")
    return message


def _slice_entry(entry: bytes, rows: slice) -> bytes:
    try:
        message, _ = _unpack_entry(memoryview(entry))
    except ValueError:
        return entry  # a new checksum would hide the damage
    priorities = None if message.priorities is None else message.priorities[rows]
    return pack_entry(message._replace(segment=message.segment.part(rows), priorities=priorities))


def _index(file: BinaryIO) -> Iterator[tuple[int, int, int]]:
    """Where each entry starts and ends, and its transitions. It skips the frames, unchecked."""
    offset, size = 0, os.fstat(file.fileno()).st_size
    while offset + _ENTRY.size <= size:
        file.seek(offset)
        header_bytes, frame_bytes, _ = _ENTRY.unpack(file.read(_ENTRY.size))
        end = offset + _ENTRY.size + header_bytes + frame_bytes
        if end > size:
            return
        try:
            message = _unpack_insert(file.read(header_bytes), b"")
        except ValueError:
            return
        yield offset, end, len(message.segment)
        offset = end
