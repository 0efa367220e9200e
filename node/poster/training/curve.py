"""Render a job's scores, training loss and learning rate as a table and as a picture."""

import csv
import io
import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from PIL import Image, ImageDraw, ImageFont

from node.poster.records.folder import Score, Trained
from node.poster.records.metrics import PairedMetric, paired
from node.poster.records.spreadsheets import name_cell

Point = tuple[float, float]

_WIDTH, _HEIGHT = 640, 440
"""This is the size of one metric's panel, in pixels."""
_LEFT, _RIGHT, _TOP, _BOTTOM = 76, 32, 72, 64
_OVERSAMPLING = 3
"""Pillow's lines are jagged, so they are drawn large and then shrunk."""
_MOST_MARKED_POINTS, _MOST_POINTS = 40, 250
_COLUMNS, _MOST_METRICS = 2, 16
_LOSS, _TRAINING, _METRIC = "#2563eb", "#d97706", "#059669"
_INK, _FAINT, _GRID = "#1f2933", "#616e7c", "#e4e7eb"


class _Series(NamedTuple):
    title: str
    points: Sequence[Point]
    colour: str
    show: Callable[[float], str] = "{:.4g}".format
    baseline: float | None = None


def curve_table(curve: Sequence[Score], trained: Sequence[Trained]) -> bytes:
    """Return the curve as CSV. A row's training loss is the mean since the row before."""
    text = io.StringIO()
    names = list(curve[-1].metrics) if curve else ["loss"]
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["round", "step", *map(name_cell, names), "train_loss", "lr", "kept"])
    before = 0
    for score in curve:
        since, before = trained[before : score.round], score.round
        losses = [each.loss for each in since if each.loss is not None]
        training = fmean(losses) if losses else None, since[-1].lr if since else None
        metrics = map(score.metrics.get, names)
        writer.writerow([score.round, score.step, *metrics, *training, int(score.is_kept)])
    return text.getvalue().encode()


def curve_picture(curve: Sequence[Score], trained: Sequence[Trained]) -> bytes:
    """Return a PNG with a panel for each metric, the training loss and the learning rate.

    `curve` must not be empty.
    """
    held_out = [_held_out(curve, each) for each in paired(curve[-1].metrics)[:_MOST_METRICS]]
    losses = [(each.step, each.loss) for each in trained if each.loss is not None]
    training = _Series("Training loss", _thinned(losses), _TRAINING)
    rates = _Series("Learning rate", _thinned([(each.step, each.lr) for each in trained]), _FAINT)
    panels = [each for each in (held_out[0], training, *held_out[1:], rates) if each.points]
    kept = next((score.step for score in curve if score.is_kept), None)
    columns = min(len(panels), _COLUMNS)
    size = _WIDTH * columns, _HEIGHT * math.ceil(len(panels) / columns)
    picture = Image.new("RGB", size, "white")
    for index, series in enumerate(panels):
        row, column = divmod(index, columns)
        picture.paste(_panel(series, kept), (column * _WIDTH, row * _HEIGHT))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def _held_out(curve: Sequence[Score], metric: PairedMetric) -> _Series:
    name = metric.name
    points = [(score.step, score.metrics[name]) for score in curve if name in score.metrics]
    colour = _LOSS if name == "loss" else _METRIC
    series = _Series(f"Held-out {metric.label}", points, colour, baseline=metric.baseline)
    return series._replace(show=_percent) if name == "accuracy" else series


def _thinned(points: Sequence[Point]) -> list[Point]:
    """Average runs of points, where there are more than a panel can show."""
    size = len(points) // _MOST_POINTS + 1
    runs = (points[start : start + size] for start in range(0, len(points), size))
    return [(run[-1][0], fmean(value for _, value in run)) for run in runs]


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


def _panel(series: _Series, kept: int | None) -> Image.Image:
    """Draw a series, with a line at the step whose checkpoint was `kept`."""
    title, points, colour, show, baseline = series
    steps, values = zip(*points, strict=True)
    right, bottom = _WIDTH - _RIGHT, _HEIGHT - _BOTTOM
    across = _Axis((0, kept or 0, *steps), 1, _LEFT, right - _LEFT)
    heights = values if baseline is None else (*values, baseline)
    up = _Axis(heights, abs(values[-1]) / 200, bottom, _TOP - bottom)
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
    if baseline is not None:
        y = up.place(baseline)
        canvas.line([(_LEFT, y), (right, y)], _FAINT)
        canvas.text((right, y - 5), f"baseline {show(baseline)}", "rs")
    if kept is not None:
        x = across.place(kept)
        canvas.line([(x, _TOP), (x, bottom)], _FAINT)
        canvas.text((x, _TOP - 6), "kept", "ms")
    placed = [(across.place(step), up.place(value)) for step, value in points]
    canvas.line(placed, colour, 2)
    for point in placed if len(placed) <= _MOST_MARKED_POINTS else (placed[0], placed[-1]):
        canvas.dot(point, colour)
    return canvas.image.reduce(_OVERSAMPLING)
