"""The line in a role's log that the Ray dashboard shows."""

import sys
import time

from qfleet.fleet.base import WORK, Kind, Reported
from qfleet.status_view import figure

_SECONDS = 10


class RoleLog:
    def __init__(self, kind: Kind) -> None:
        self._work = WORK[kind]
        self._last: Reported | None = None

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
            parts.insert(0, f"{work / span:,.0f} {self._work}/s, waiting {waited / span:.0%}")
        # The dashboard opens on stderr.
        print(time.strftime("%H:%M:%S"), ", ".join(parts), file=sys.stderr, flush=True)
        self._last = now
