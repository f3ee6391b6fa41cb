"""Everything that a report says, in whichever format."""

from collections.abc import Sequence
from dataclasses import dataclass

from qfleet.results.aggregates import Aggregate, aggregates
from qfleet.results.final_scores import Result, results_by_env
from qfleet.results.groups import group_by_method
from qfleet.results.history import read_histories
from qfleet.results.notes import Note, notes_on
from qfleet.run import Run


@dataclass(frozen=True)
class Findings:
    results: dict[str, list[Result]]  # by environment
    labels: list[str]  # of the groups
    atari: list[Aggregate]
    notes: list[Note]

    @classmethod
    def of(cls, folders: Sequence[Run]) -> Findings:
        runs, left_out = read_histories(folders)
        groups = group_by_method(runs)
        labels = list(dict.fromkeys(group.label for group in groups))
        results = results_by_env(groups)
        every = (result for its in results.values() for result in its)
        atari = aggregates(sorted(every, key=lambda result: labels.index(result.label)))
        return cls(results, labels, atari, [*map(Note, left_out), *notes_on(results, atari)])
