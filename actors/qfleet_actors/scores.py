"""What episodes and evaluations give. Apart from the roles, so that reading it takes no torch."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean

from qfleet_core.roles import Weights

MAX_INFO_NAMES = 64


@dataclass
class Episode:
    score: float = 0.0
    steps: int = 0
    # A running total or a verdict in `info` needs its last value, and a cost its sum.
    info: dict[str, float] = field(default_factory=dict)

    def add(self, score: float, numbers: dict[str, float] | None) -> None:
        self.score += score
        self.steps += 1
        for name, value in numbers.items() if numbers else ():
            if name in self.info or len(self.info) < MAX_INFO_NAMES:
                self.info[name] = value
                self.info[f"{name}/sum"] = self.info.get(f"{name}/sum", 0.0) + value


def mean_info(infos: Iterable[dict[str, float]]) -> dict[str, float]:
    """Each name's mean over the episodes that have it."""
    values = defaultdict(list)
    for info in infos:
        for name, value in info.items():
            values[name].append(value)
    return {name: fmean(values[name]) for name in list(values)[:MAX_INFO_NAMES]}


@dataclass
class Scores:
    scores: list[float] = field(default_factory=list)
    capped: int = 0  # episodes cut off at `eval_max_steps`
    steps: int = 0
    infos: list[dict[str, float]] = field(default_factory=list)

    @property
    def mean(self) -> float:
        return fmean(self.scores)

    @property
    def info(self) -> dict[str, float]:
        return mean_info(self.infos)


@dataclass(frozen=True)
class Evaluation:
    result: Scores
    weights: Weights
    fleet_steps: int  # when the weights were taken
    solved: bool  # these weights have now met `until_score` twice
