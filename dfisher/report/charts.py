"""The geometry of the charts. The templates draw it as inline SVG."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from dfisher.comparison.findings import Estimate
from dfisher.comparison.sizes import LearningCurve


class Axis(NamedTuple):
    """Maps data between ``low`` and ``high`` to positions between ``start`` and ``end``."""

    low: float
    high: float
    start: float
    end: float
    ticks: Sequence[float] = ()
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        low, high, value = map(math.log if self.logarithmic else float, (*self[:2], value))
        return round(self.start + (value - low) / (high - low) * (self.end - self.start), 1)


def build_interval_axis(
    estimates: Iterable[Estimate | None], start: float, end: float, *, zero: bool = True
) -> Axis:
    """Return an axis that spans the intervals, with round ticks."""
    ends = [bound for each in estimates if each for bound in (each.low, each.high)]
    low, high = min([*ends, 0] if zero else ends), max([*ends, 0])
    margin = max(high - low, 1) * 0.06
    low, high = low - margin, high + margin
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * m for m in (1, 2, 5, 10) if (high - low) / (power * m) <= 6)
    steps = range(math.ceil(low / step), math.floor(high / step) + 1)
    return Axis(low, high, start, end, [round(n * step, 6) for n in steps])


def build_size_axis(curves: Iterable[LearningCurve], start: float, end: float) -> Axis:
    """Return a logarithmic axis over the curves' training sizes."""
    sizes = [point.images for curve in curves for point in curve.points]
    low, high = min(sizes) / 1.25, max(sizes) * 1.25
    multiples = (1, 2, 5) if high / low < 1000 else (1,)
    ticks = [m * 10**p for p in range(10) for m in multiples if low <= m * 10**p <= high]
    return Axis(low, high, start, end, ticks, logarithmic=True)


def format_curve_line(curve: LearningCurve, x: Axis, y: Axis) -> str:
    """Return the points of a polyline through the curve."""
    return _format_points((x(point.images), y(point.mAP.value)) for point in curve.points)


def format_curve_band(curve: LearningCurve, x: Axis, y: Axis) -> str:
    """Return the points of a polygon around its intervals."""
    upper = [(x(point.images), y(point.mAP.high)) for point in curve.points]
    lower = [(x(point.images), y(point.mAP.low)) for point in curve.points]
    return _format_points(upper + lower[::-1])


def format_precision_line(precision: Sequence[float]) -> str:
    """Return a polyline in a 100 × 100 square, from precisions at evenly spaced recalls."""
    last = len(precision) - 1
    return _format_points((100 * i / last, 100 * (1 - value)) for i, value in enumerate(precision))


def _format_points(points: Iterable[tuple[float, float]]) -> str:
    return " ".join(f"{round(x, 1):g},{round(y, 1):g}" for x, y in points)
