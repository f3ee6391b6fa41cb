"""What a user sees during a sweep."""

import time
from typing import Any

from qfleet.progress import Display
from qfleet.status_view import clock, figure
from qfleet.sweeps import view
from qfleet.sweeps.folder import Sweep

_PANEL_SECONDS = 0.5
_LINE_SECONDS = 10.0
_TARGETS_IN_A_LINE = 3


class SweepProgress(Display):
    def __init__(self, sweep: Sweep, shown: bool) -> None:
        super().__init__(shown)
        self._sweep = sweep
        self._finished: dict[str, dict[str, Any]] = {}
        self._shown_at = time.monotonic()

    def tick(self) -> None:
        pause = _PANEL_SECONDS if self._live else _LINE_SECONDS
        if not self._shown or time.monotonic() - self._shown_at < pause:
            return
        self._shown_at, status = time.monotonic(), self._sweep.status(self._finished)
        if self._live:
            self._draw(view.panel(status))
        else:
            best = "; ".join(view.best(status)[-_TARGETS_IN_A_LINE:])
            self.say(f"{view.tally(status)}." + f" Best so far: {best}." * bool(best))

    def show_end_of(self, row: dict[str, Any]) -> None:
        if row["state"] == "finished":
            outcome = f"finished in {clock(row['wall_seconds'])}, score {figure(row['score'])}."
        else:
            outcome = f"{row['state']}: {row['reason'] or 'It had not begun.'}"
        self.say(f"{row['name']} {outcome}")

    def __exit__(self, *exception: object) -> None:
        self._draw([])  # the closing lines take the panel's place
        super().__exit__(*exception)
