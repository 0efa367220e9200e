"""Pair a job's held-out metrics with their trivial baselines, and format them for people."""

from collections.abc import Mapping
from typing import NamedTuple

from market.base.text import printable

LONGEST_NAME = 64


class PairedMetric(NamedTuple):
    name: str
    value: float
    baseline: float | None
    """A model that always gives the same answer scores this."""

    @property
    def label(self) -> str:
        """A user's own metric may have any name, which this makes safe to show."""
        return printable(self.name, LONGEST_NAME)

    def show(self, value: float) -> str:
        return f"{value:.1%}" if self.name == "accuracy" else show_number(value)

    def __str__(self) -> str:
        beside = "" if self.baseline is None else f" (baseline {self.show(self.baseline)})"
        return f"{self.label} {self.show(self.value)}{beside}"


def show_number(value: float) -> str:
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e6 or not value else f"{value:.3e}"


def paired(metrics: Mapping[str, float]) -> list[PairedMetric]:
    """Return each metric with its baseline, in their order."""
    baselines = {name: "majority" if name == "accuracy" else f"baseline_{name}" for name in metrics}
    return [
        PairedMetric(name, value, metrics.get(baselines[name]))
        for name, value in metrics.items()
        if name not in baselines.values()
    ]


def show_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(map(str, paired(metrics)))
