"""Render a job's held-out scores as a table and as a picture."""

import csv
import io
import math
from collections.abc import Callable, Sequence

from PIL import Image, ImageDraw, ImageFont

from node.poster.records.folder import Score

Point = tuple[float, float]

_WIDTH, _HEIGHT = 640, 440
"""This is the size of one metric's panel, in pixels."""
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 32, 72, 64
_OVERSAMPLING = 3
"""Pillow's lines are jagged, so they are drawn large and then shrunk."""
_MOST_MARKED_POINTS = 40
_INK, _FAINT, _GRID = "#1f2933", "#616e7c", "#e4e7eb"


def curve_table(curve: Sequence[Score]) -> bytes:
    text = io.StringIO()
    names = list(curve[-1].metrics) if curve else ["loss"]
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["round", "step", *names])
    writer.writerows([score.round, score.step, *map(score.metrics.get, names)] for score in curve)
    return text.getvalue().encode()


def curve_picture(curve: Sequence[Score]) -> bytes:
    """Return a PNG of the loss, and of the accuracy if there is one. `curve` must not be empty."""
    styles = {"loss": ("#2563eb", "{:.4g}".format), "accuracy": ("#059669", _percent)}
    names = [name for name in styles if name in curve[-1].metrics]
    picture = Image.new("RGB", (_WIDTH * len(names), _HEIGHT))
    for index, name in enumerate(names):
        points = [(score.step, score.metrics[name]) for score in curve if name in score.metrics]
        picture.paste(_panel(f"Held-out {name}", points, *styles[name]), (index * _WIDTH, 0))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def _percent(share: float) -> str:
    return f"{100 * share:.1f}".removesuffix(".0") + "%"


class _Axis:
    def __init__(self, values: Sequence[float], finest: float, start: float, length: float) -> None:
        """Cover `values` between two round numbers, with ticks at least `finest` apart."""
        low, high = min(values), max(values)
        rough = max(finest, (high - low) / 6) or 1
        power = 10 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        first = math.floor(low / step)
        last = max(first + 1, math.ceil(high / step))
        self.ticks: list[float] = [index * step for index in range(first, last + 1)]
        self.start, self.length = start, length

    def place(self, value: float) -> float:
        low, high = self.ticks[0], self.ticks[-1]
        return self.start + self.length * (value - low) / (high - low)


class _Canvas:
    def __init__(self) -> None:
        size = (_WIDTH * _OVERSAMPLING, _HEIGHT * _OVERSAMPLING)
        self.image = Image.new("RGB", size, "white")
        self._draw = ImageDraw.Draw(self.image)

    def line(self, points: Sequence[Point], colour: str, width: int = 1) -> None:
        scaled = [_scaled(point) for point in points]
        self._draw.line(scaled, colour, width * _OVERSAMPLING, joint="curve")

    def dot(self, point: Point, colour: str) -> None:
        self._draw.circle(_scaled(point), 4 * _OVERSAMPLING, colour, "white", _OVERSAMPLING)

    def text(self, at: Point, text: str, anchor: str, size: int = 14, colour: str = _FAINT) -> None:
        font = ImageFont.load_default(size * _OVERSAMPLING)
        self._draw.text(_scaled(at), text, colour, font, anchor)


def _scaled(point: Point) -> Point:
    return point[0] * _OVERSAMPLING, point[1] * _OVERSAMPLING


def _panel(
    title: str, points: Sequence[Point], colour: str, show: Callable[[float], str]
) -> Image.Image:
    steps, values = zip(*points, strict=True)
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM
    across = _Axis((0, *steps), 1, _LEFT, right - _LEFT)
    up = _Axis(values, abs(values[-1]) / 200, bottom, _TOP - bottom)
    canvas = _Canvas()
    canvas.text((_LEFT, 44), title, "ls", 20, _INK)
    canvas.text((right, 44), f"from {show(values[0])} to {show(values[-1])}", "rs", 16, colour)
    canvas.text(((_LEFT + right) / 2, bottom + 48), "steps on each shard", "ms")
    for tick in up.ticks:
        y = up.place(tick)
        canvas.line([(_LEFT, y), (right, y)], _GRID)
        canvas.text((_LEFT - 10, y), show(tick), "rm")
    for tick in across.ticks:
        x = across.place(tick)
        canvas.line([(x, bottom), (x, bottom + 5)], _FAINT)
        canvas.text((x, bottom + 23), f"{tick:,.0f}", "ms")
    canvas.line([(_LEFT, _TOP), (_LEFT, bottom), (right, bottom)], _FAINT)
    placed = [(across.place(step), up.place(value)) for step, value in points]
    canvas.line(placed, colour, 2)
    for point in placed if len(placed) <= _MOST_MARKED_POINTS else (placed[0], placed[-1]):
        canvas.dot(point, colour)
    return canvas.image.reduce(_OVERSAMPLING)
