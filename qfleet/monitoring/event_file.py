"""A run's records as TensorBoard events.

When a point arrives, TensorBoard drops those of its tag that are at the same step or a later one.
So each tag's steps rise strictly here, over all of a run's files: a point whose step is taken, as
after a kill or in a confirming evaluation, moves to the next one that is free.
"""

import struct
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qfleet.metrics import METRICS
from qfleet_core.files import writing

_TIMED = "score_by_seconds"  # TensorBoard's own time axes would count the pause before a resume
_MAX_LATE_SECONDS = 2
_HEAD, _CHECKSUM_BYTES = struct.Struct("<Q4x"), 4  # before and after each event


class EventFile:
    """A resumed run starts another file, since a kill may have cut the last one short."""

    def __init__(self, folder: Path) -> None:
        self._earlier = _files_in(folder)
        # Files are read in the order of their names, and the last machine's clock may be ahead.
        stamp = max([time.time(), *(_stamp_of(path) + 1e-3 for path in self._earlier)])
        self._path = folder / f"events.out.tfevents.{stamp:.6f}.qfleet"
        self._last: dict[str, int] = {}

    def write(self, record: dict[str, Any]) -> None:
        # Not on import: the first record comes when the roles are already at work. And not
        # TensorBoard's own writer, whose thread would keep a full disk to itself.
        from tensorboard.compat.proto.event_pb2 import Event  # type: ignore
        from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore

        while self._earlier:
            self._last |= _last_steps(self._earlier.pop(0))
        values: dict[int, list[dict[str, Any]]] = {}
        for tag, step, value in _points(record):
            if value is not None:
                at = self._place(tag, step)
                values.setdefault(at, []).append({"tag": tag, "simple_value": value})
        with writing(self._path), self._path.open("ab") as file:
            events = [] if file.tell() else [Event(file_version="brain.Event:2")]
            events += [Event(step=at, summary={"value": there}) for at, there in values.items()]
            for event in events:
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())

    def _place(self, tag: str, step: int) -> int:
        last = self._last.get(tag, -1)
        # Several scores in every second would stretch the time axis. Then the newest one stands.
        crowded = tag.startswith(_TIMED) and last >= step + _MAX_LATE_SECONDS
        self._last[tag] = last if crowded else max(step, last + 1)
        return self._last[tag]


def resumed_at(folder: Path) -> list[int]:
    """The steps that a run had made when it was resumed, as near as its files tell."""
    return [_last_steps(path).get("learning/episodes", 0) for path in _files_in(folder)[:-1]]


def _points(record: dict[str, Any]) -> Iterator[tuple[str, int, float | None]]:
    for name, metric in METRICS.items():
        if metric.tensorboard == "score":
            short = name.removesuffix("_score")
            yield f"score/{short}", record["steps"], record.get(name)
            yield f"{_TIMED}/{short}", round(record["wall_seconds"]), record.get(name)
        # An evaluation's steps and updates are those of older weights.
        elif metric.tensorboard and record.get("kind") != "eval":
            yield f"{metric.tensorboard}/{name}", record["steps"], record.get(name)
    for name, value in record.get("info", {}).items():
        tag = f"info_{record['kind']}/{name}".encode(errors="replace").decode()
        yield tag, record["steps"], value


def _files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("events.out.tfevents.*.qfleet"))


def _stamp_of(path: Path) -> float:
    return float(path.stem.removeprefix("events.out.tfevents."))


def _last_steps(path: Path) -> dict[str, int]:
    """Of each tag, up to where the file is cut short or damaged."""
    from google.protobuf.message import DecodeError  # type: ignore
    from tensorboard.compat.proto.event_pb2 import Event

    data = memoryview(path.read_bytes())
    last: dict[str, int] = {}
    while len(data) > _HEAD.size:
        stop = _HEAD.size + _HEAD.unpack_from(data)[0]
        if stop + _CHECKSUM_BYTES > len(data):
            break
        try:
            event = Event.FromString(bytes(data[_HEAD.size : stop]))
        except DecodeError:
            break
        last |= {value.tag: event.step for value in event.summary.value}
        data = data[stop + _CHECKSUM_BYTES :]
    return last
