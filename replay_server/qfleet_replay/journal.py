"""A shard's segments on disk, so that it can come back.

A folder holds chunks. `NAME.segments` is a run of records, each an Insert message behind its two
lengths and a CRC-32. `NAME.priorities` holds recent priorities, as float32, and their CRC-32.
A chunk needs no other, so chunks can be dealt out to any number of shards.
"""

import os
import struct
import time
import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from qfleet_core.files import write_atomically, writing
from qfleet_core.spec import Spec
from qfleet_replay import protocol
from qfleet_replay.protocol import Insert
from qfleet_replay.table import Table

_RECORD = struct.Struct("<III")
_CHUNKS = 16  # in a full table, so the disk holds a sixteenth more than the memory
_MAX_CHUNK_BYTES = 2**26


@dataclass
class _Chunk:
    path: Path
    first_key: int
    stop_key: int


class Journal:
    def __init__(self, folder: Path, table: Table, spec: Spec) -> None:
        """Fills the table with what the folder holds."""
        self._folder = folder
        self._table = table
        self._chunks: deque[_Chunk] = deque()
        self._file: BinaryIO | None = None
        self.damage: list[str] = []
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        for path in sorted(folder.glob("*.segments")):
            self._restore(path, spec)
        self._drop_evicted()

    def append(self, message: Insert) -> None:
        """Call this just after the table has taken the segment."""
        store = self._table.store
        if self._file is None:
            # Names sort by age, even if this machine's clock is behind the last one's.
            stamp = max([time.time_ns(), *(int(c.path.stem) + 1 for c in self._chunks)])
            path = self._folder / f"{stamp:020}.segments"
            self._chunks.append(_Chunk(path, store.next_key - len(message.segment), 0))
        chunk = self._chunks[-1]
        header, frames = protocol.pack(message)
        checksum = zlib.crc32(frames, zlib.crc32(header))
        with writing(chunk.path):
            self._file = self._file or chunk.path.open("ab")
            self._file.write(_RECORD.pack(len(header), len(frames), checksum) + header + frames)
            self._file.flush()
        chunk.stop_key = store.next_key
        full = chunk.stop_key - chunk.first_key >= max(256, store.capacity / _CHUNKS)
        if full or self._file.tell() >= _MAX_CHUNK_BYTES:
            self._close_chunk()
            self._drop_evicted()

    def save_priorities(self) -> None:
        for chunk in self._chunks:
            priorities = self._table.priorities(chunk.first_key, chunk.stop_key)
            if priorities is not None:
                data = priorities.astype("<f4").tobytes()
                data += zlib.crc32(data).to_bytes(4, "little")
                write_atomically(chunk.path.with_suffix(".priorities"), data, durable=False)

    def close(self) -> None:
        if self._file:
            with writing(self._chunks[-1].path):
                os.fsync(self._file.fileno())
        self._close_chunk()
        self.save_priorities()

    def _close_chunk(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _restore(self, path: Path, spec: Spec) -> None:
        first_key = self._table.store.next_key
        try:
            for message in read_chunk(path, spec):
                self._table.insert(message.segment, message.priorities)
        except ValueError as error:
            kept = self._table.store.next_key - first_key
            self.damage.append(f"{path} is damaged after its first {kept:,} transitions: {error}.")
        stop_key = self._table.store.next_key
        self._chunks.append(_Chunk(path, first_key, stop_key))
        priorities = _read_priorities(path.with_suffix(".priorities"))[: stop_key - first_key]
        self._table.reprioritize(first_key + np.arange(len(priorities)), priorities)

    def _drop_evicted(self) -> None:
        while self._chunks and self._chunks[0].stop_key <= self._table.store.oldest_key:
            path = self._chunks.popleft().path
            path.with_suffix(".priorities").unlink(missing_ok=True)
            path.unlink()


def read_chunk(path: Path, spec: Spec) -> Iterator[Insert]:
    """Yields the records up to the first damaged one, which is a ValueError."""
    data = memoryview(path.read_bytes())
    while data:
        if len(data) < _RECORD.size:
            raise ValueError("a record is cut short")
        header_bytes, frame_bytes, checksum = _RECORD.unpack_from(data)
        stop = _RECORD.size + header_bytes + frame_bytes
        body, data = data[_RECORD.size : stop], data[stop:]
        if zlib.crc32(body) != checksum:
            raise ValueError("a record does not match its checksum")
        message = protocol.unpack([body[:header_bytes], bytes(body[header_bytes:])])
        if not isinstance(message, Insert):
            raise ValueError("a record is no segment")
        protocol.check_insert(message, spec)
        yield message


def _read_priorities(path: Path) -> np.ndarray:
    data = path.read_bytes() if path.exists() else b""
    intact = zlib.crc32(data[:-4]).to_bytes(4, "little") == data[-4:]
    return np.frombuffer(data[:-4] if intact else b"", "<f4")


def deal_chunks(root: Path, folders: list[Path]) -> None:
    """Share the chunks anywhere under `root` between these folders, evenly and in order of age."""
    chunks = sorted(root.glob("*/*.segments"), key=lambda path: path.name)
    if {chunk.parent for chunk in chunks} == set(folders):
        return
    load = dict.fromkeys(folders, 0)
    for chunk in reversed(chunks):
        folder = min(folders, key=load.__getitem__)
        load[folder] += chunk.stat().st_size
        folder.mkdir(exist_ok=True)
        for file in list(chunk.parent.glob(f"{chunk.stem}.*")):
            file.rename(folder / file.name)
