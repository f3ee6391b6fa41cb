"""One frame of a video: the game, with the Q-values beside it."""

from collections import deque

import numpy as np
from PIL import Image, ImageDraw, ImageFont

HEIGHT = 420  # twice Atari's
WIDTH = 300
_MAX_GAME_WIDTH = 840
_MAX_BARS = 18
_MARGIN = 14
_BARS_TOP, _BARS_BOTTOM, _BARS_LEFT, _BARS_RIGHT = 62, 342, 118, 232
_TRACE_TOP, _TRACE_BOTTOM = 370, 408
BACKGROUND, TEXT, BAR, GREEDY = (22, 26, 34), (228, 232, 238), (96, 116, 148), (255, 176, 46)


class Panel:
    def __init__(self, actions: list[str], picture: np.ndarray) -> None:
        self._actions = actions
        height, width = picture.shape[:2]
        zoom = min(HEIGHT / height, _MAX_GAME_WIDTH / width)
        # H.264 needs even sides.
        self._game = (2 * max(1, round(width * zoom / 2)), max(1, round(height * zoom)))
        self._resample = Image.Resampling.NEAREST if zoom >= 2 else Image.Resampling.LANCZOS
        self._large, self._small = ImageFont.load_default(16), ImageFont.load_default(12)
        self._widest_gap = 1e-30
        self._trace: deque[float] = deque(maxlen=WIDTH - 2 * _MARGIN)

    def frame(self, picture: np.ndarray, q: np.ndarray, step: int, score: float) -> Image.Image:
        side = Image.new("RGB", (WIDTH, HEIGHT), BACKGROUND)
        draw = ImageDraw.Draw(side)
        draw.text((_MARGIN, 10), f"score {score:,.7g}", TEXT, self._large)
        draw.text((WIDTH - _MARGIN, 10), f"step {step:,}", TEXT, self._large, "ra")
        self._draw_bars(draw, q)
        self._draw_trace(draw, float(q.max()))
        frame = Image.new("RGB", (self._game[0] + WIDTH, HEIGHT), BACKGROUND)
        game = Image.fromarray(picture).resize(self._game, self._resample)
        frame.paste(game, (0, (HEIGHT - game.height) // 2))
        frame.paste(side, (game.width, 0))
        return frame

    def _draw_bars(self, draw: ImageDraw.ImageDraw, q: np.ndarray) -> None:
        """Q-values differ by little, so a bar falls short of the best by its action's gap."""
        shown = np.sort(np.argsort(-q, kind="stable")[:_MAX_BARS])
        shown = shown[np.isfinite(q[shown])]  # an illegal action has no bar
        gaps = q.max() - q[shown]
        self._widest_gap = max(self._widest_gap, float(gaps.max()))
        title = (
            "Q-values" if len(shown) == np.isfinite(q).sum() else f"The best {len(shown)} Q-values"
        )
        draw.text((_MARGIN, _BARS_TOP - 20), title, TEXT, self._small)
        pitch = min(34, (_BARS_BOTTOM - _BARS_TOP) // len(shown))
        for row, (action, gap) in enumerate(zip(shown, gaps, strict=True)):
            middle, greedy = _BARS_TOP + (row + 0.5) * pitch, action == q.argmax()
            end = _BARS_RIGHT - 0.95 * gap / self._widest_gap * (_BARS_RIGHT - _BARS_LEFT)
            box = (_BARS_LEFT, middle - pitch / 3, float(end), middle + pitch / 3)
            draw.rectangle(box, GREEDY if greedy else BAR)
            ink = GREEDY if greedy else TEXT
            value = format(q[action], ".3f" if 0.01 < abs(q.max()) < 1000 else ".4g")
            draw.text((_MARGIN, middle), self._actions[action], ink, self._small, "lm")
            draw.text((WIDTH - _MARGIN, middle), value, ink, self._small, "rm")

    def _draw_trace(self, draw: ImageDraw.ImageDraw, value: float) -> None:
        self._trace.append(value)
        low, high = min(self._trace), max(self._trace)
        title = f"Recent max Q, from {low:.4g} to {high:.4g}"
        draw.text((_MARGIN, _TRACE_TOP - 20), title, TEXT, self._small)
        heights = np.interp(self._trace, (low, high), (_TRACE_BOTTOM, _TRACE_TOP))
        draw.line([(_MARGIN + i, float(y)) for i, y in enumerate(heights)], TEXT)
