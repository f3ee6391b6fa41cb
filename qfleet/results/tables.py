"""A report's final scores as CSV or JSON."""

import csv
import io
import json
from statistics import fmean
from typing import Any

from qfleet.results import scores
from qfleet.results.aggregates import Aggregate
from qfleet.results.final_scores import Result, level_with_the_best
from qfleet.results.findings import Findings
from qfleet.results.history import INFO_KINDS, History
from qfleet_core.settings.config_file import flattened

_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


def as_json(findings: Findings) -> str:
    rows = [row | {"each_run": list(map(_run, result.runs))} for result, row in _rows(findings)]
    atari = [
        {"group": a.label, "published": a.published, "games": sorted(a.games), "runs": a.runs}
        | _figures(a)
        for a in findings.atari
    ]
    notes = [note.text for note in findings.notes]
    return json.dumps({"scores": rows, "atari": atari, "notes": notes}, indent=1) + "\n"


def as_csv(findings: Findings) -> str:
    """A group's figures over all games stand in each of its rows, so that there is one table."""
    totals = {
        a.label: {"group_games": len(a.games)} | _figures(a, "group_") for a in findings.atari
    }
    rows = []
    for result, row in _rows(findings):
        symptoms = row.pop("symptoms")
        notes = (note.text for note in findings.notes if result.env in note.envs or not note.envs)
        row |= totals[result.label] if result.normalised else {}
        rows.append(flattened(row) | {"symptoms": " ".join(symptoms), "notes": " ".join(notes)})
    columns = dict.fromkeys(key for row in rows for key in row)
    text = io.StringIO()
    # All text is quoted, for the spreadsheets that split at a semicolon.
    writer = csv.DictWriter(text, columns, quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    writer.writerows({key: _inert(value) for key, value in row.items()} for row in rows)
    return text.getvalue()


def _inert(value: object) -> object:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    risky = isinstance(value, str) and value.lstrip(" ").startswith(_FORMULA_STARTS)
    return f"'{value}" if risky else value


def _rows(findings: Findings) -> list[tuple[Result, dict[str, Any]]]:
    rows = []
    for results in findings.results.values():
        level = level_with_the_best(results)
        rows += [(result, _row(result, result in level)) for result in results]
    return rows


def _row(result: Result, level: bool) -> dict[str, Any]:
    mean, low, high = result.mean or (None, None, None)
    row: dict[str, Any] = {"env": result.env, "group": result.label, "runs": len(result.scored)}
    row |= {"mean": mean, "low": low, "high": high, "level_with_best": level}
    row |= {"unfinished": len(result.unfinished)}
    row |= {counter: result.spent(counter) for counter in ("steps", "wall_seconds")}
    if result.normalised:
        row["human_normalised"] = fmean(result.normalised)
        for name, end in (("low", low), ("high", high)):
            normalised = None if end is None else scores.human_normalised(result.env, end)
            row[f"human_normalised_{name}"] = normalised
    if result.published_frames:
        row["published_frames"] = result.published_frames
        for agent in scores.PUBLISHED_AGENTS:
            row[agent.lower()] = result.published(agent)
            row[f"{agent.lower()}_200m"] = result.published(agent, scores.PUBLISHED_FRAMES[-1])
    row |= {f"{kind}_info": result.info(kind) for kind in INFO_KINDS}
    return row | {"symptoms": list(dict.fromkeys(s for run in result.runs for s in run.symptoms))}


def _figures(aggregate: Aggregate, prefix: str = "") -> dict[str, float | None]:
    return {
        f"{prefix}{name}{suffix}": value
        for name, estimate in aggregate.figures.items()
        for suffix, value in zip(("", "_low", "_high"), estimate, strict=True)
    }


def _run(run: History) -> dict[str, Any]:
    return {
        "name": run.name,
        "seed": run.settings["seed"],
        **{key: run.status.get(key) for key in ("state", "steps", "wall_seconds")},
        "score": run.score if run.scored_by else None,
        "scored_by": run.scored_by,
        **{f"{kind}_info": run.info(kind) for kind in INFO_KINDS},
        "symptoms": run.symptoms,
    }
