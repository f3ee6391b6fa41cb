"""Tells the driver how long a role has made no progress, and where it stands."""

import sys
import sysconfig
import threading
import time
import traceback
from pathlib import Path

from qfleet.fleet.base import STALL_SECONDS, START_SECONDS, Pulse
from qfleet.fleet.control import Uplink
from qfleet_core import heartbeat

_LOOK_SECONDS = 0.25
_LOADING = ("<frozen importlib", "/numba/core/")
_PYTHONS_OWN = (sysconfig.get_path("stdlib"), "<")


class Watchdog(threading.Thread):
    def __init__(self, name: str, watched: threading.Thread, uplink: Uplink) -> None:
        super().__init__(daemon=True)
        self._role_name = name
        self._watched = watched
        self._uplink = uplink
        self._logged = ""

    def run(self) -> None:
        beats, stalled = heartbeat.beats, 0.0
        while True:
            before = time.monotonic()
            time.sleep(_LOOK_SECONDS)
            # A pause of the whole process, as when a laptop sleeps, is for the driver to judge.
            passed = min(1.0, time.monotonic() - before)
            beats, stalled = heartbeat.beats, (stalled + passed) * (beats == heartbeat.beats)
            if self._uplink.pulse_is_due():
                self._uplink.poll()
                self._uplink.pulse(self._pulse(stalled))

    def _pulse(self, stalled: float) -> Pulse:
        frame = sys._current_frames().get(self._watched.ident or 0) if stalled else None
        stack = traceback.extract_stack(frame) if frame else traceback.StackSummary()
        loading = any(mark in call.filename for call in stack for mark in _LOADING)
        if not stack or (loading and stalled < START_SECONDS):
            return Pulse(self._role_name, 0.0)
        call = next(c for c in reversed(stack) if not _is_pythons_own(c.filename))
        where = f"in {call.name} ({Path(call.filename).name}, line {call.lineno})"
        if stalled > STALL_SECONDS and where != self._logged:
            self._logged = where
            heading = f"No progress for {stalled:.0f} s, at:\n"
            print(heading, *stack.format(), sep="", end="", file=sys.stderr, flush=True)
        return Pulse(self._role_name, stalled, where)


def _is_pythons_own(file: str) -> bool:
    return file.startswith(_PYTHONS_OWN) and "-packages" not in file
