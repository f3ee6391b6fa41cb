"""What a reader must know before comparing the scores."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from qfleet.planning import rules
from qfleet.results.aggregates import Aggregate
from qfleet.results.final_scores import Result, level_with_the_best
from qfleet.results.groups import Settings, differing, spelled, split
from qfleet.results.history import History
from qfleet.status_view import count

_PROTOCOL = ("protocol", "frame_skip", "noop_max", "eval_epsilon", "eval_max_steps", "env_args")
_FULL_GAME_FRAMES = 108_000
_NAMES_IN_A_NOTE = 4


class Note(NamedTuple):
    text: str
    envs: tuple[str, ...] = ()  # that it is about


def notes_on(results: dict[str, list[Result]], aggregates: Sequence[Aggregate]) -> list[Note]:
    runs = [run for its in results.values() for result in its for run in result.runs]
    found = [(env, text) for env, its in results.items() for text in _within(its)]
    # What holds in 57 games is said once.
    notes = [
        Note(f"In {_some(env for env, _ in its)}, {text}", tuple(env for env, _ in its))
        for text, its in split(found, lambda pair: pair[1]).items()
    ]
    return [*_across_games(results, aggregates), *notes, *_on_runs(runs)]


def _some(names: Iterable[str], word: str = "and") -> str:
    *others, last = names = list(names)
    if len(names) > _NAMES_IN_A_NOTE:
        others = names[: _NAMES_IN_A_NOTE - 1]
        last = f"{len(names) - len(others):,} others"
    return f"{', '.join(others)} {word} {last}" if others else last


def _quoted(labels: Iterable[str]) -> str:
    return _some(f"“{label}”" for label in labels)


def _too_few_seeds(best: str, *others: str) -> str:
    if len(others) == 1:  # the same words whichever leads, so that games share one note
        return f"the seeds are too few to tell {_quoted(sorted([best, *others]))} apart."
    return f"the seeds are too few to tell the best, “{best}”, from {_quoted(others)}."


def _differences(settings: Sequence[Settings]) -> Iterator[str]:
    for what, names in (("protocol", _PROTOCOL), ("budget", rules.BUDGET)):
        keys = [key for key in differing(settings) if key.partition(".")[0] in names]
        if keys:
            listed = "; ".join(f"{key} is {_some(_values(settings, key), 'or')}" for key in keys)
            yield f"the runs differ in {what}: {listed}."


def _values(settings: Sequence[Settings], key: str) -> list[str]:
    values = {"unset" if each.get(key) is None else spelled(each[key]) for each in settings}
    return sorted(values, key=lambda text: (len(text), text))


def _within(results: list[Result]) -> Iterator[str]:
    runs = [run for result in results for run in result.runs]
    yield from _differences([run.settings for run in runs])
    if len({run.scored_by for run in runs} - {None}) > 1:
        yield "some runs count with an evaluation and those that have none with their training."
    if len(level := level_with_the_best(results)) > 1:
        yield _too_few_seeds(*(result.label for result in level))
    for result in results:
        if len({run.settings["seed"] for run in result.scored}) < len(result.scored):
            yield f"{_quoted([result.label])} repeats a seed, so its interval may be too narrow."
    compared = (run for result in results if result.published_frames for run in result.scored)
    if any(map(_cut_short, compared)):
        yield f"evaluation episodes end before {_FULL_GAME_FRAMES:,} frames, unlike published ones."


def _cut_short(run: History) -> bool:
    return run.scored_by == "eval_score" and 4 * run.settings["eval_max_steps"] < _FULL_GAME_FRAMES


def _across_games(results: dict[str, list[Result]], aggregates: Sequence[Aggregate]) -> list[Note]:
    ours = [aggregate for aggregate in aggregates if not aggregate.published]
    games = tuple(dict.fromkeys(game for aggregate in ours for game in aggregate.games))
    texts = []
    if len(games) > 1:
        settings = [[r.settings | r.by_game for its in results[g] for r in its.runs] for g in games]
        within = {text for its in settings for text in _differences(its)}
        across = _differences([each for its in settings for each in its])
        texts += [f"Across the games, {text}" for text in across if text not in within]
        best = max(ours, key=lambda aggregate: aggregate.figures["iqm"].value)
        level = [a.label for a in ours if a is not best and not best.differs_from(a)]
        if any(len(aggregate.games) < len(games) for aggregate in ours):
            texts.append("The groups have played different games, so their totals do not compare.")
        elif level:
            texts.append(f"Over all games, {_too_few_seeds(best.label, *level)}")
    if games and not any(result.published_frames for game in games for result in results[game]):
        texts.append(
            "No published scores: they need protocol=sticky, frame_skip=4 and no env_args."
        )
    return [Note(text, games) for text in texts]


def _on_runs(runs: list[History]) -> Iterator[Note]:
    scored = [run for run in runs if run.scored_by]
    for what, its in (
        ("Left out for lack of a score", [run for run in runs if not run.scored_by]),
        ("Counted though unfinished", [r for r in scored if r.status["state"] != "finished"]),
        ("Scored before the final weights", [r for r in scored if r.stale_score_step is not None]),
        ("With signs of not learning", [run for run in runs if run.symptoms]),
    ):
        if its:
            text = f"{what}: {count(len(its), 'run')} ({_some(run.name for run in its)})."
            yield Note(text, tuple(run.env for run in its))
