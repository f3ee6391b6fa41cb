"""What every benchmark is told."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from benchmarks.peers import PeerError, run_peer


@dataclass(frozen=True)
class Options:
    peers: bool
    seconds: float
    run: str | None
    patience: float | None
    only: Sequence[str]
    seeds: int

    def peer(self, name: str, task: str, **arguments: object) -> dict[str, float] | None:
        """A peer's figures, or None if peers are off or this one cannot run here."""
        if not self.peers:
            return None
        try:
            return run_peer(name, task, **{"seconds": self.seconds} | arguments)
        except PeerError as error:
            print(f"Leaving out {name}: {error}", file=sys.stderr)
            return None
