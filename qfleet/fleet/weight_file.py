"""A node's copy of the newest weights. It is written once, however many actors read it."""

import fcntl
import math
import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgpack
import numpy as np

from qfleet_core.files import writing
from qfleet_core.roles import Weights

_HEADER = struct.Struct("<QQQ")
_LENGTH = struct.Struct("<Q")

Buffer = bytes | memoryview


class Stamp(NamedTuple):
    """Orders broadcasts. A version would not: it goes back when the learner restarts."""

    launch: int = 0  # of the learner
    number: int = 0
    size: int = 0  # in bytes; 0 while there is nothing to read


class WeightFile:
    """A stamp, then the weights, overwritten in place. Use one object in each thread.

    The stamp is blank during a write, and a reader checks it before and after. So no reader can
    hold up the learner, and none sees a mixture.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with writing(path):
            self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
        self._read_at = Stamp()
        self._weights: Weights | None = None

    def stamp(self) -> Stamp:
        return Stamp(
            *_HEADER.unpack(os.pread(self._file, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))
        )

    def write(self, stamp: Stamp, parts: Sequence[Buffer]) -> None:
        """Older weights than the file has are dropped."""
        fcntl.flock(self._file, fcntl.LOCK_EX)
        try:
            if stamp > self.stamp():
                with writing(self._path), open(self._file, "r+b", closefd=False) as file:
                    os.pwrite(self._file, bytes(_HEADER.size), 0)
                    file.seek(_HEADER.size)
                    file.writelines(parts)
                    file.flush()
                    os.pwrite(self._file, _HEADER.pack(*stamp), 0)
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def read(self, newer_than: Stamp) -> tuple[Stamp, bytes] | None:
        if (stamp := self.stamp()) <= newer_than:
            return None
        data = os.pread(self._file, stamp.size, _HEADER.size)
        return (stamp, data) if self.stamp() == stamp else None

    def newest(self) -> Weights | None:
        if found := self.read(self._read_at):
            self._read_at, self._weights = found[0], unpack(found[1])
        return self._weights


def pack(weights: Weights) -> list[Buffer]:
    """An index, then each array's memory as it lies, with no transposing or copying."""
    index, parts = [], []
    for name, array in weights.arrays.items():
        axes = sorted(range(array.ndim), key=array.strides.__getitem__, reverse=True)
        laid = array.transpose(axes)
        index.append((name, array.dtype.str, laid.shape, list(map(axes.index, range(array.ndim)))))
        parts.append(laid.ravel().view(np.uint8).data)
    head = msgpack.packb([weights.version, index])
    head += bytes(-len(head) % 8)  # so that the arrays are aligned
    return [_LENGTH.pack(len(head)), head, *parts]


def unpack(data: bytes) -> Weights:
    at = _LENGTH.size + _LENGTH.unpack_from(data)[0]
    unpacker = msgpack.Unpacker()
    unpacker.feed(data[_LENGTH.size : at])
    version, index = unpacker.unpack()
    arrays = {}
    for name, dtype, shape, axes in index:
        arrays[name] = (
            np.frombuffer(data, dtype, math.prod(shape), at).reshape(shape).transpose(axes)
        )
        at += arrays[name].nbytes
    return Weights(version, arrays)
