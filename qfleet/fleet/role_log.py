"""What a role writes to its log, which the Ray dashboard shows."""

import sys
import time

from qfleet.fleet.base import WORK, Launch, Reported
from qfleet.status_view import figure

_SECONDS = 10


class RoleLog:
    def __init__(self, launch: Launch) -> None:
        self._work = WORK[launch.kind]
        self._last: Reported | None = None
        if launch.restart:
            _write(launch.restart.message)

    def note(self, now: Reported) -> None:
        last = self._last
        if last and now.seconds - last.seconds < _SECONDS:
            return
        figures = (now.report.counters | now.report.gauges).items()
        parts = [f"{key.replace('_', ' ')} {figure(value)}" for key, value in figures]
        if last:
            span = now.seconds - last.seconds
            work = now.report.counters[self._work] - last.report.counters[self._work]
            waited = sum(now.waits.values()) - sum(last.waits.values())
            rate = f"{work / span:,.0f} {self._work.replace('_', ' ')}/s"
            parts.insert(0, f"{rate}, waiting {waited / span:.0%}")
        _write(", ".join(parts))
        self._last = now


def readable(text: str) -> str:
    """The dashboard's log viewer takes whatever follows a percent sign for a comment."""
    return text.replace("%", " percent")


def _write(text: str) -> None:
    # The dashboard opens on stderr.
    print(time.strftime("%H:%M:%S"), readable(text), file=sys.stderr, flush=True)
