"""Atari scores on a common scale, and published ones to hold them against."""

import csv
import functools
from collections.abc import Mapping
from importlib import resources

import numpy as np

# Few games that predict the median of all 57 (Aitchison et al. 2022). The weights were fitted
# anew from the authors' data (maitchison/Atari-5, MIT).
ATARI_5 = {
    "battle_zone": 0.3820,
    "name_this_game": 0.3108,
    "phoenix": 0.1241,
    "qbert": 0.0805,
    "double_dunk": 0.0679,
}
ATARI_10 = {
    "battle_zone": 0.1888,
    "name_this_game": 0.1287,
    "phoenix": 0.1643,
    "qbert": 0.0592,
    "double_dunk": 0.0852,
    "amidar": 0.0825,
    "bowling": 0.0559,
    "frostbite": 0.0691,
    "kung_fu_master": 0.0986,
    "riverraid": 0.0486,
}

PUBLISHED_AGENTS = ("DQN", "Rainbow")
PUBLISHED_FRAMES = tuple(millions * 10**6 for millions in (1, 2, 4, 10, 20, 40, 200))


def human_normalised(game: str, score: float) -> float:
    """0 for random play and 1 for the human player."""
    random, human = baselines()[game]
    return (score - random) / (human - random)


def median_estimate(weights: Mapping[str, float], games: Mapping[str, np.ndarray]) -> np.ndarray:
    """The median of 57 games, from the mean human-normalised scores of a few. 1 is human here."""
    logs = [w * np.log10(1 + 100 * np.maximum(0, games[game])) for game, w in weights.items()]
    return (10 ** np.sum(logs, axis=0) - 1) / 100


def published_frames(frames: float) -> int:
    """The least published budget that is no smaller, so that a comparison never flatters us."""
    overshoot = 1.02  # a run ends a little past its budget
    return next((f for f in PUBLISHED_FRAMES if f * overshoot >= frames), PUBLISHED_FRAMES[-1])


@functools.cache
def published(agent: str, frames: int) -> dict[str, float]:
    """The scores of 55 games with sticky actions."""
    rows = (row for row in _table("atari_published.csv") if row["agent"] == agent)
    return {row["game"]: float(row[f"{frames // 10**6}M"]) for row in rows}


@functools.cache
def baselines() -> dict[str, tuple[float, float]]:
    """The random and the human score of the 57 usual Atari games."""
    return {
        row["game"]: (float(row["random"]), float(row["human"])) for row in _table("atari57.csv")
    }


def _table(name: str) -> csv.DictReader:
    lines = resources.files("qfleet.results").joinpath(name).read_text().splitlines()
    return csv.DictReader(line for line in lines if not line.startswith("#"))
