"""What an evaluation gives. Apart from the evaluator, so that reading it takes no torch."""

import statistics
from dataclasses import dataclass, field

from qfleet_core.roles import Weights


@dataclass
class Scores:
    scores: list[float] = field(default_factory=list)
    capped: int = 0  # episodes cut off at `eval_max_steps`
    steps: int = 0

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)


@dataclass(frozen=True)
class Evaluation:
    result: Scores
    weights: Weights
    fleet_steps: int  # when the weights were taken
    solved: bool  # these weights have now met `until_score` twice
