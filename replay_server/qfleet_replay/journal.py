"""A shard's segments on disk, so that it can come back. Its folder holds chunks."""

import os
import time
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from qfleet_core.data.spec import Spec
from qfleet_core.files import write_atomically, writing
from qfleet_core.heartbeat import beat
from qfleet_replay.chunks import (
    chunk_path,
    pack_entry,
    pack_priorities,
    priorities_path,
    read_chunk,
    read_priorities,
)
from qfleet_replay.protocol import Insert
from qfleet_replay.table import Table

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
            beat()
        self._drop_evicted()

    def append(self, message: Insert) -> None:
        """Call this just after the table has taken the segment."""
        store = self._table.store
        if self._file is None:
            # Names sort by age, even if this machine's clock is behind the last one's.
            stamp = max([time.time_ns(), *(int(c.path.stem) + 1 for c in self._chunks)])
            path = chunk_path(self._folder, stamp)
            self._chunks.append(_Chunk(path, store.next_key - len(message.segment), 0))
        chunk = self._chunks[-1]
        with writing(chunk.path):
            self._file = self._file or chunk.path.open("ab")
            self._file.write(pack_entry(message))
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
                data = pack_priorities(priorities)
                write_atomically(priorities_path(chunk.path), data, durable=False)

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
        priorities = read_priorities(path)[: stop_key - first_key]
        self._table.reprioritize(first_key + np.arange(len(priorities)), priorities)

    def _drop_evicted(self) -> None:
        while self._chunks and self._chunks[0].stop_key <= self._table.store.oldest_key:
            path = self._chunks.popleft().path
            priorities_path(path).unlink(missing_ok=True)
            path.unlink()
