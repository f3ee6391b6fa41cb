"""Ctrl-C and SIGTERM ask for an orderly stop. A second Ctrl-C does not wait."""

import signal
import threading
from typing import Any

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupts:
    def __init__(self) -> None:
        self._received: set[int] = set()
        self._active = threading.current_thread() is threading.main_thread()

    def __call__(self) -> bool:
        return bool(self._received)

    def __enter__(self) -> Interrupts:
        self._previous = {number: signal.getsignal(number) for number in _SIGNALS}
        self.listen()
        return self

    def listen(self) -> None:
        """Call it again after `ray.init`, which puts in a handler of its own."""
        for number in _SIGNALS if self._active else ():
            signal.signal(number, self._handle)

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and number in self._received:
            raise KeyboardInterrupt
        self._received.add(number)

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._previous.items() if self._active else ():
            signal.signal(number, handler or signal.SIG_DFL)
