"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from html import escape

import numpy as np

from qfleet.results.curves import band

_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a4fc9", "#444444")
_WIDTH, _HEIGHT = 520, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 498, 10, 226
_TIME_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
_MAX_DOTS = 20


def colour(index: int) -> str:
    """Colours that colour-blind readers can tell apart, for as long as they last."""
    return _COLOURS[index] if index < len(_COLOURS) else f"hsl({index * 137.5 % 360},60%,40%)"


class _Axis:
    """Maps values to pixels, between round numbers."""

    def __init__(self, low: float, high: float, start: int, end: int) -> None:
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


def chart(title: str, groups: Sequence[Sequence[np.ndarray]], timed: bool) -> str:
    """Each group has a curve for each run, against seconds or steps. Empty if none has a point."""
    groups = [[curve for curve in group if len(curve)] for group in groups]
    if not any(groups):
        return ""
    xs, ys = np.concatenate([curve for group in groups for curve in group]).T
    x_label, unit = "steps", 1
    if timed:
        name, unit = next(u for u in _TIME_UNITS if xs.max() >= 3 * u[1] or u[1] == 1)
        x_label = f"wall-clock time ({name})"
    x = _Axis(0, max(1, xs.max() / unit), _LEFT, _RIGHT)
    y = _Axis(ys.min(), ys.max(), _BOTTOM, _TOP)

    def place(points: np.ndarray) -> np.ndarray:
        return np.column_stack([x(points[:, 0] / unit), y(points[:, 1])]).round(1)

    parts = [_frame(x, y, x_label)]
    for index, curves in enumerate(groups):
        parts.append(f'<g color="{colour(index)}">')
        means = band(curves) if len(curves) > 1 else np.empty((0, 4))
        parts += [_line(place(curve), "seed" if len(means) else "main") for curve in curves]
        if len(means):
            outline = np.concatenate([means[:, [0, 2]], means[::-1, [0, 3]]])
            parts.append(f'<polygon class="band" points="{_points(place(outline))}"/>')
            parts.append(_line(place(means), "main"))
        parts.append("</g>")
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{escape(title)} against {x_label}">{"".join(parts)}</svg></figure>'
    )


def _frame(x: _Axis, y: _Axis, x_label: str) -> str:
    parts = [f'<text x="{(_LEFT + _RIGHT) / 2}" y="{_HEIGHT - 6}">{x_label}</text>']
    for at, text in x.marks():
        parts.append(f'<path d="M{at} {_TOP}V{_BOTTOM}"/>')
        parts.append(f'<text x="{at}" y="{_BOTTOM + 17}">{text}</text>')
    for at, text in y.marks():
        parts.append(f'<path d="M{_LEFT} {at}H{_RIGHT}"/>')
        parts.append(f'<text class="y" x="{_LEFT - 7}" y="{at}" dy="4">{text}</text>')
    return "".join(parts)


def _line(pixels: np.ndarray, kind: str) -> str:
    dots = pixels if len(pixels) <= _MAX_DOTS else ()  # a line of one point would not show
    circles = "".join(f'<circle cx="{x:g}" cy="{y:g}" r="2.2"/>' for x, y in dots)
    return f'<g class="{kind}"><polyline points="{_points(pixels)}"/>{circles}</g>'


def _points(pixels: np.ndarray) -> str:
    return " ".join(f"{x:g},{y:g}" for x, y in pixels)
