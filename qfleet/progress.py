"""What a user sees during a run: a live panel on a terminal, and plain lines elsewhere."""

import sys
import time
from typing import Any, Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from qfleet import status_view
from qfleet.planning.plan import Plan
from qfleet.planning.summary import headline
from qfleet.run import LIVE, Run

_LINE_SECONDS = 5.0


class Display:
    def __init__(self, shown: bool = True) -> None:
        self._shown = shown
        on_terminal = shown and sys.stdout.isatty()
        self._live = Live(console=Console(), auto_refresh=False) if on_terminal else None

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()

    def _draw(self, lines: list[str]) -> None:
        if self._live:
            self._live.update(Text("\n".join(lines)), refresh=True)

    def say(self, line: str) -> None:
        if self._live:
            self._live.console.print(Text(line), soft_wrap=True)
        elif self._shown:
            print(line, flush=True)


class Progress(Display):
    def __init__(self, plan: Plan, run: Run) -> None:
        super().__init__()
        self._line_at = time.monotonic()
        self._told_dashboard = self._told_final = False
        self.say(headline(plan))
        self.say(f"Run folder: {run.path}")

    def show_status(self, status: dict[str, Any]) -> None:
        if self._live:
            self._draw(status_view.summary(status))
            return
        if status["dashboard_url"] and not self._told_dashboard:
            self._told_dashboard = True
            self.say(f"Ray dashboard: {status_view.dashboard(status)}")
        ended = status["state"] not in LIVE
        if ended or (status["steps"] and time.monotonic() - self._line_at > _LINE_SECONDS):
            self._line_at = time.monotonic()
            self.say(status_view.one_line(status))
        if ended and status["state"] != "failed":  # an exception tells that
            self.say("\n".join([*status["symptoms"], status["reason"]]))
        elif status["evaluating_final_weights"] and not self._told_final:
            self._told_final = True
            self.say("Training has ended. Evaluating the final weights, which Ctrl-C skips.")

    def show_record(self, record: dict[str, Any]) -> None:
        if record["kind"] == "event":
            self.say(record["message"])
        elif record["kind"] == "eval" and record["capped"]:
            self.say(f"{record['capped']} evaluation episodes were cut off at eval_max_steps.")
