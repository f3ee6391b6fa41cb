"""Sharing the journals of a run between the shards that it resumes with.

Whole chunks are renamed, and only the few that straddle a shard's share are cut. Nothing changes
until the cut pieces and a list of all the renames are on disk. So after a kill, the next call
either finishes that list or starts afresh.
"""

import contextlib
import itertools
import json
import math
import shutil
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from qfleet_core.files import write_atomically, writing
from qfleet_replay import chunks

_STAGING = ".resharding"
_PLAN = "plan.json"
_UNEVEN = 1 / 16  # of a shard's capacity: smaller differences are not worth a move


class _Piece(NamedTuple):
    """A range of a chunk's transitions."""

    chunk: Path
    first: int
    stop: int


def reshard(root: Path, folders: list[Path], capacity: int) -> None:
    """Share the transitions in all folders of `root` evenly between these folders.

    `capacity` is that of the whole replay.
    """
    with writing(root):
        _carry_out(root)
        paths = sorted(root.glob("*/*.segments"), key=lambda path: (path.name, path), reverse=True)
        if not paths or (len(folders) == 1 and {path.parent for path in paths} == set(folders)):
            return
        lengths = {path: chunks.count_transitions(path) for path in paths}
        share = math.ceil(capacity / len(folders))
        kept = _count_kept(lengths, capacity, room=share * len(folders))
        spread = max(kept.values()) - min(kept.values())
        if (
            kept.keys() == set(folders)
            and max(kept.values()) <= share
            and spread <= share * _UNEVEN
        ):
            return
        _prepare(root, lengths, _assign(_newest(lengths, kept), folders, sum(kept.values())))
        _carry_out(root)


def _count_kept(lengths: dict[Path, int], capacity: int, room: int) -> dict[Path, int]:
    """How many transitions of each folder to keep.

    A full shard's journal starts with some that have left its table. So what is too much comes
    off the fullest folders.
    """
    stored: Counter[Path] = Counter()
    for chunk, length in lengths.items():
        stored[chunk.parent] += length
    old_share = math.ceil(capacity / len(stored))
    held = sum(min(count, old_share) for count in stored.values())
    left, kept = min(room, max(capacity, held)), {}
    for i, (folder, count) in enumerate(reversed(stored.most_common())):
        kept[folder] = min(count, left // (len(stored) - i))
        left -= kept[folder]
    return kept


def _newest(lengths: dict[Path, int], kept: dict[Path, int]) -> Iterator[_Piece]:
    """`lengths` has the newest chunk first, and so has the result."""
    left = dict(kept)
    for chunk, length in lengths.items():
        count = min(length, left[chunk.parent])
        left[chunk.parent] -= count
        if count or not length:  # an unreadable chunk goes along, for a shard to report
            yield _Piece(chunk, length - count, length)


def _assign(pieces: Iterator[_Piece], folders: list[Path], total: int) -> list[tuple[_Piece, Path]]:
    """Each goes where most room is left, so that every shard gets old and new transitions."""
    room = {folder: (total + i) // len(folders) for i, folder in enumerate(folders)}
    assigned = []
    for chunk, first, stop in pieces:
        while True:
            folder = max(folders, key=room.__getitem__)
            count = min(stop - first, room[folder])
            assigned.append((_Piece(chunk, stop - count, stop), folder))
            room[folder] -= count
            stop -= count
            if stop == first:
                break
    return assigned


def _prepare(root: Path, lengths: dict[Path, int], assigned: list[tuple[_Piece, Path]]) -> None:
    staging = root / _STAGING
    staging.mkdir()
    # With new names only, a plan that is carried out twice cannot take one file for another.
    taken = {int(chunk.stem) for chunk in lengths}
    renames = []
    for (chunk, first, stop), folder in reversed(assigned):
        stamp = next(n for n in itertools.count(int(chunk.stem)) if n not in taken)
        taken.add(stamp)
        source, target = chunk, chunks.chunk_path(folder, stamp)
        if stop - first < lengths[chunk]:
            source = staging / f"{stamp}.piece"
            write_atomically(source, chunks.slice_chunk(chunk, first, stop))
            if len(priorities := chunks.read_priorities(chunk)[first:stop]):
                write_atomically(chunks.priorities_path(source), chunks.pack_priorities(priorities))
        renames.append([str(path.relative_to(root)) for path in (source, target)])
    plan = {"rename": renames, "remove": [str(chunk.relative_to(root)) for chunk in lengths]}
    write_atomically(staging / _PLAN, json.dumps(plan).encode())


def _carry_out(root: Path) -> None:
    staging = root / _STAGING
    if (staging / _PLAN).exists():
        plan = json.loads((staging / _PLAN).read_bytes())
        for source, target in plan["rename"]:
            (root / target).parent.mkdir(exist_ok=True)
            for old, new in zip(_files(root / source), _files(root / target), strict=True):
                if old.exists():
                    old.rename(new)
        for chunk in plan["remove"]:
            for file in _files(root / chunk):
                file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # unless it is still in use
                (root / chunk).parent.rmdir()
    if staging.exists():
        shutil.rmtree(staging)


def _files(chunk: Path) -> tuple[Path, Path]:
    return chunk, chunks.priorities_path(chunk)
