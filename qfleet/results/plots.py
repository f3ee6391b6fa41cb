"""Which lines one environment's charts have, and the legend that names them."""

from collections.abc import Iterator, Sequence
from statistics import median

from qfleet.results.chart import MAX_GROUPS, Line, chart, colour
from qfleet.results.curves import MAX_POINTS
from qfleet.results.final_scores import Result, ranked
from qfleet.results.history import History
from qfleet.results.markup import Html, tag
from qfleet.status_view import count

_MAX_RUNS = 8  # whose own lines a reader can follow
_POINTS_AMONG_MANY = 50
_MEANS = (
    "A thick line, in its 95% bootstrap band, is the mean of a group's runs that reach that far. "
    "It is drawn only where more than half of them do. A thin line is a single run."
)


class Plots:
    def __init__(self, results: list[Result], labels: list[str], among_many: bool) -> None:
        """A group's place in `labels` gives it the same colour in every environment."""
        self.results = results
        self._labels = labels
        best = ranked(results)[:MAX_GROUPS]
        self.drawn = [result for result in results if result in best]
        self._runs = [run for result in self.drawn for run in result.runs]
        self._brief = among_many or len(self._runs) > _MAX_RUNS
        self._points = _POINTS_AMONG_MANY if among_many else MAX_POINTS
        listed = (run for result in results for run in result.runs)
        self._numbers = {run: number for number, run in enumerate(listed, 1)}

    def chart(self, title: str, x: str, y: str, info: str | None = None) -> Html:
        groups = {
            self._labels.index(result.label): [
                Line(self._numbers[run], run.name, run.curve(x, y, self._points, info))
                for run in result.runs
            ]
            for result in self.drawn
        }
        return chart(title, groups, x != "steps", self._brief, self._points)

    def overview(self, x: str) -> Html:
        """The evaluation score, if there is enough of it for a curve."""
        points = median(len(run.curve(x, "eval_score", self._points)) for run in self._runs)
        y, name = ("eval_score", "evaluation") if points > 2 else ("train_score", "training")
        return self.chart(f"{self.results[0].env}, in {name}", x, y)

    def numbered(self, run: History, result: Result) -> Html:
        style = f"border-color:{colour(self._labels.index(result.label))}"
        badge = tag("span", self._numbers[run], kind="number", style=style)
        return tag("span", badge, " ", run.name)

    def key(self) -> Iterator[Html]:
        entries = []
        for result in self.drawn:
            size = f" ({count(len(result.runs), 'run')})"
            runs = [] if self._brief else [self.numbered(run, result) for run in result.runs]
            entries.append([tag("span", labelled(result.label, self._labels), size), *runs])
        yield legend(entries)
        if len(self.drawn) < len(self.results):
            yield tag(
                "p", f"The charts show the best {len(self.drawn)} of {len(self.results)} groups."
            )
        if len(self._runs) > len(self.drawn):
            yield tag("p", _MEANS)


def labelled(label: str, labels: list[str]) -> Html:
    swatch = tag("span", kind="swatch", style=f"background:{colour(labels.index(label))}")
    return tag("span", swatch, label)


def legend(entries: Sequence[Sequence[Html]]) -> Html:
    """Each entry is a group's label and then its runs."""
    items = (tag("li", tag("b", label), *runs) for label, *runs in entries)
    return tag("ul", *items, kind="legend")
