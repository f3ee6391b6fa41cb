"""Send a run's settings and metrics to a tracker, from where that tracker's copy ends."""

import argparse
import contextlib
import itertools
import json
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import IO, Any

from qfleet.metrics import METRICS
from qfleet.monitoring.trackers import require_installed
from qfleet.monitoring.trackers_clients import CLIENTS, Client, Point, locked
from qfleet.run import Run
from qfleet_core.errors import QfleetError

_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 3.0, 300.0
_RECORDS_AT_ONCE = 100


class Sender:
    def __init__(self, name: str, run: Run, say: Callable[[str], object]) -> None:
        self._name = name
        self._run = run
        self._say = say
        self._client: Client | None = None
        self._read = self._offset = 0  # lines and bytes of metrics.jsonl that are dealt with

    def follow(self, ended: threading.Event) -> bool:
        """Send until the run has ended. Returns whether the tracker then has everything."""
        failures = 0
        while True:
            last = ended.is_set()
            try:
                self._catch_up(last)
            except Exception as error:  # each library has its own, and lets others' through
                traceback.print_exc()
                if not failures:
                    reason = " ".join(str(error).split()) or repr(error)
                    self._say(f"Cannot send to {self._name} for now: {reason:.300}")
                failures += 1
            else:
                if failures:
                    self._say(f"{self._name} is back, and has what it had missed.")
                failures = 0
            if last:
                return not failures
            ended.wait(min(_PAUSE_SECONDS * 2 ** min(failures, 10), _LONGEST_PAUSE_SECONDS))

    def _catch_up(self, last: bool) -> None:
        if not self._client:
            self._client = CLIENTS[self._name](self._run)
            self._say(f"Sending to {self._name}: {self._client.where}")
        path = self._run.path / "metrics.jsonl"
        if path.exists():
            with path.open("rb") as file:
                self._send_from(file, self._client)
        if last:
            self._client.finish(self._run.status()["state"])

    def _send_from(self, file: IO[bytes], client: Client) -> None:
        file.seek(self._offset)
        whole = itertools.takewhile(lambda line: line.endswith(b"\n"), file)
        while lines := list(itertools.islice(whole, _RECORDS_AT_ONCE)):
            new = [(i, line) for i, line in enumerate(lines, self._read) if i >= client.has_lines]
            if points := list(_points(new)):
                client.send(points)
            self._read += len(lines)
            self._offset += sum(map(len, lines))


def _points(lines: list[tuple[int, bytes]]) -> Iterator[Point]:
    for number, line in lines:
        try:
            record = json.loads(line)
            point = Point(number, record["steps"], record["wall_seconds"], _values(record))
        except ValueError, KeyError, TypeError:  # a damaged line must not hold up the rest
            continue
        if point.values:
            yield point


def _values(record: dict[str, Any]) -> dict[str, float]:
    kind = record["kind"]
    # An evaluation's other figures are those of older weights.
    names = {"train": METRICS.keys() - {"steps"}, "eval": {"eval_score"}}.get(kind, set())
    values = {name: record.get(name) for name in names}
    values |= {f"{kind}_info/{name}": v for name, v in (record.get("info") or {}).items()}
    return {name: v for name, v in values.items() if v is not None and math.isfinite(v)}


def _await_the_driver(ended: threading.Event, patience: float) -> None:
    os.read(0, 1)  # it writes when the run ends, and the pipe closes if it is killed
    ended.set()
    time.sleep(patience)
    os.killpg(0, signal.SIGKILL)  # the driver gave us a process group of our own


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tracker", choices=CLIENTS)
    parser.add_argument("run", type=Run, help="a run folder")
    parser.add_argument("--follow", type=float, help=argparse.SUPPRESS)  # the driver's patience
    options = parser.parse_args()
    folder = options.run.path / "trackers" / options.tracker
    try:
        options.run.about()
        require_installed([options.tracker])
        if not options.follow and options.run.is_live():
            raise QfleetError(f"{options.run.path} holds a run that is still going.")
    except QfleetError as error:
        sys.exit(str(error))
    folder.mkdir(parents=True, exist_ok=True)
    to_driver = os.dup(1)
    os.dup2(2, 1)  # what the libraries print belongs in the log

    def say(line: str) -> None:
        with contextlib.suppress(BrokenPipeError):
            os.write(to_driver, f"{line}\n".encode(errors="replace"))

    ended = threading.Event()
    if options.follow:
        threading.Thread(
            target=_await_the_driver, args=[ended, options.follow], daemon=True
        ).start()
    else:
        ended.set()
    with locked(folder):  # the sender of a driver that was killed may still be at work
        return 0 if Sender(options.tracker, options.run, say).follow(ended) else 1


if __name__ == "__main__":
    sys.exit(main())
