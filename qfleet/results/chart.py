"""Line charts as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

import numpy as np

from qfleet.results.curves import unbroken_bands
from qfleet.results.markup import Html

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fc9", "#444444")
_WIDTH, _HEIGHT = 440, 250
_RIGHT, _TOP, _BOTTOM = 418, 14, 202
_DIGIT_WIDTH, _BADGE_WIDTH = 10, 23  # at the largest type, which a phone gets
_TIME_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
_MAX_DOTS = 20
MAX_GROUPS = len(_COLOURS)


class Line(NamedTuple):
    number: int  # by which the page's tables and legend know the run
    name: str
    points: np.ndarray


def colour(index: int) -> str:
    """Colours that colour-blind readers can tell apart, for as long as they last."""
    return _COLOURS[index] if index < len(_COLOURS) else f"hsl({index * 137.5 % 360},60%,40%)"


class _Axis:
    """Maps values to pixels, between round numbers."""

    def __init__(self, low: float, high: float, start: float, end: float) -> None:
        if math.isclose(low, high, rel_tol=1e-4, abs_tol=1e-30):
            margin = abs(low) / 10 or 1
            low, high = low - margin, high + margin
        rough = (high - low) / 6
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * m for m in (1, 2, 5, 10, 20) if power * m >= rough)
        self.ticks = step * np.arange(math.floor(low / step), math.ceil(high / step) + 1, dtype=int)
        self._pixels = (start, end)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return np.interp(values, self.ticks[[0, -1]], self._pixels)

    def marks(self) -> list[tuple[float, str]]:
        peak = abs(self.ticks).max()
        sizes = (("", 1e12, 1), ("B", 1e9, 1e9), ("M", 1e6, 1e6), ("k", 1e4, 1e3), ("", 0, 1))
        suffix, unit = next((suffix, unit) for suffix, least, unit in sizes if peak >= least)
        texts = [f"{tick / unit:g}{suffix}" if tick else "0" for tick in self.ticks]
        return list(zip(self(self.ticks).round(1), texts, strict=True))


def chart(
    title: str, groups: Mapping[int, Sequence[Line]], timed: bool, brief: bool, most: int
) -> Html:
    """Each colour has a line for each run, against seconds or steps. Empty if none has a point.

    A `brief` chart draws a group's runs only if they have no mean. A mean has `most` points.
    """
    lines = [line for group in groups.values() for line in group]
    xs, ys = np.concatenate([line.points for line in lines]).T
    if not len(xs):
        return Html()
    x_label, unit = "steps", 1
    if timed:
        name, unit = next(u for u in _TIME_UNITS if xs.max() >= 3 * u[1] or u[1] == 1)
        x_label = f"wall-clock time ({name})"
    y = _Axis(ys.min(), ys.max(), _BOTTOM, _TOP)
    left = 8 + _DIGIT_WIDTH * max(3, *(len(text) for _, text in y.marks()))
    x = _Axis(0, max(1, xs.max() / unit), left, _RIGHT)

    def place(points: np.ndarray) -> np.ndarray:
        return np.column_stack([x(points[:, 0] / unit), y(points[:, 1])]).round(1)

    # Where any group can have a mean, a thick line is never a single run.
    kind = "seed" if len(lines) > len(groups) else "main"
    parts, badges = [_frame(x, y, x_label, left)], _Badges()
    for index, group in groups.items():
        parts.append(f'<g color="{colour(index)}">')
        curves = [line.points for line in group]
        bands = unbroken_bands(curves, most) if len(group) > 1 else []
        for line in () if brief and bands else group:
            if len(line.points):
                parts.append(_line(place(line.points), kind, line.name))
                if len(lines) > 1 and not brief:
                    badges.add(line, place(line.points), colour(index))
        for means in bands:
            outline = np.concatenate([means[:, [0, 2]], means[::-1, [0, 3]]])
            parts.append(f'<polygon class="band" points="{_points(place(outline))}"/>')
            parts.append(_line(place(means), "main", "mean"))
        parts.append("</g>")
    parts += badges.parts
    return Html(
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(title)} against {x_label}">{"".join(parts)}</svg></figure>'
    )


class _Badges:
    """Each run's number lies on its line, as near the end as the others leave room for."""

    def __init__(self) -> None:
        self.parts: list[str] = []
        self._taken = np.array([[np.inf, np.inf]])

    def add(self, line: Line, pixels: np.ndarray, colour: str) -> None:
        along = np.linspace(pixels[-1, 0], pixels[0, 0], 100)
        on_line = np.column_stack([along, np.interp(along, *pixels.T)])
        beside = pixels[-1] - np.outer(np.arange(1, 4), [_BADGE_WIDTH, 0])  # for a short line
        spots = np.concatenate([on_line, beside[beside[:, 0] > _BADGE_WIDTH]])
        room = np.linalg.norm(spots[:, None] - self._taken, axis=2).min(1)
        x, y = spot = spots[room.round().clip(max=_BADGE_WIDTH).argmax()]
        self._taken = np.vstack([self._taken, spot])
        self.parts.append(
            f'<g class="badge" color="{colour}" transform="translate({x:.1f} {y:.1f})">'
            f'<title>{escape(line.name)}</title><circle r="10"/>'
            f'<text dy=".35em">{line.number}</text></g>'
        )


def _frame(x: _Axis, y: _Axis, x_label: str, left: int) -> str:
    parts = [f'<text x="{(left + _RIGHT) / 2}" y="{_HEIGHT - 6}">{x_label}</text>']
    for at, text in x.marks():
        parts.append(f'<path d="M{at} {_TOP}V{_BOTTOM}"/>')
        parts.append(f'<text x="{at}" y="{_BOTTOM + 22}">{text}</text>')
    for at, text in y.marks():
        parts.append(f'<path d="M{left} {at}H{_RIGHT}"/>')
        parts.append(f'<text class="y" x="{left - 7}" y="{at}" dy="4">{text}</text>')
    return "".join(parts)


def _line(pixels: np.ndarray, kind: str, name: str) -> str:
    dots = pixels if len(pixels) <= _MAX_DOTS else ()  # a line of one point would not show
    circles = "".join(f'<circle cx="{x:g}" cy="{y:g}" r="2.2"/>' for x, y in dots)
    polyline = f'<polyline points="{_points(pixels)}"/>'
    return f'<g class="{kind}"><title>{escape(name)}</title>{polyline}{circles}</g>'


def _points(pixels: np.ndarray) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in pixels.tolist())
