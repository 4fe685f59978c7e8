"""One-vs-rest linear classifiers by stochastic steps, for all classes and any number of partitions.

For each class, the weights minimise ``½‖w‖² + (C / r²) Σ loss(yᵢ w·φ(xᵢ))``. Here ``φ(x)`` is
``x`` minus the mean row, with a constant appended for the bias, and ``r²`` is the mean of
``‖x − mean‖²``. So ``C`` means the same whatever the scale of the vectors.

A pass is a :meth:`Solver.sweep` of each partition from the same weights, then a
:meth:`Solver.merge` of their updates.
"""

import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from dfisher.maths.linear.codes import BLOCK, Packed, decode_block
from dfisher.maths.linear.products import compute_scores
from dfisher.maths.linear.steps import StepRule
from dfisher.maths.linear.sweep import Sweep, compute_centre_dots
from dfisher.maths.simd import lanes
from dfisher.maths.simd.jit import kernel
from dfisher.maths.simd.lanes import load, store

Loss = Literal["hinge", "logistic"]
Rule = Literal["dual", "primal"]

# The bias feature's square, relative to r². A larger one correlates all rows and slows the steps.
_BIAS = 0.05
_DAMPING = 0.7  # of the best step along summed updates
_DRIFT_MULTIPLE = 1.5  # the slack, in RMS drifts of the scores, beyond which pairs are skipped
_GAIN_MARGIN = 3  # the safety factor on the predicted gain of the next pass
MAX_PASSES = 100
TOLERANCE = 0.01


class LinearWeights(NamedTuple):
    """Trained classifiers."""

    weights: np.ndarray  # (blocks, classes, 128) float32
    bias: np.ndarray  # (classes,) float32

    def score(self, vectors: Packed) -> np.ndarray:
        """Shape (rows, classes)."""
        return compute_scores(vectors, self.weights) + self.bias


class RowSums(NamedTuple):
    """The number of a set of vectors, their sum (blocks, 128) and the sum of their squares."""

    size: int
    first: np.ndarray
    squares: float

    @classmethod
    def from_vectors(cls, vectors: Packed, used: np.ndarray) -> Self:
        """The sums over the rows that ``used`` marks."""
        first = np.zeros((vectors.filled.shape[1], BLOCK), np.float32)
        squares = _sum_rows(*vectors, used, first)
        return cls(int(used.sum()), first.astype(np.float64), squares)

    @classmethod
    def merge(cls, parts: Iterable[Self]) -> Self:
        """The sums of several sets together, holding only one part at a time."""
        total = cls(0, np.zeros(()), 0.0)
        for part in parts:
            total = cls._make(map(operator.add, total, part, strict=True))
        return total


@kernel
def _sum_rows(
    filled: np.ndarray, scales: np.ndarray, codes: np.ndarray, used: np.ndarray, first: np.ndarray
) -> float:
    squares, index = 0.0, 0
    for row in range(len(filled)):
        for block in range(len(first)):
            if filled[row, block]:
                values = decode_block(codes, index, scales[index] * used[row])
                store(first, (block, 0), load(first, (block, 0), BLOCK) + values)
                squares += lanes.reduce_sum(values * values)
                index += 1
    return squares


class ConvergenceState(NamedTuple):
    """The convergence state of each class."""

    active: np.ndarray  # bool: still improving
    objective: np.ndarray  # the dual's value
    step: np.ndarray  # the step size applied to the last pass's updates
    passes: int
    gain: np.ndarray  # of the last pass, or zero before the first


class Iterate(NamedTuple):
    """The weights (blocks + 1, classes, 128), whose last block holds the bias feature's."""

    weights: np.ndarray
    convergence: ConvergenceState


class Update(NamedTuple):
    """The update that sweeps propose for each class."""

    change: np.ndarray  # in the weights
    gain: np.ndarray  # in the dual objective, as estimated within each partition
    rise: np.ndarray  # in the dual's separable term alone

    @classmethod
    def merge(cls, *parts: Self) -> Self:
        return cls._make(sum(terms[1:], terms[0]) for terms in zip(*parts, strict=True))


@dataclass(frozen=True, eq=False)
class Solver:
    """A training problem, without its rows and labels."""

    centre: np.ndarray  # (blocks, 128) float32: the mean row
    spread: float  # r²
    c: float
    loss: Loss = "hinge"
    rule: Rule = "dual"
    """``primal`` is the paper's SGD (Bottou), with the rate 1/λ(t + t₀) and t₀ one pass. ``dual``
    sizes each step exactly (Hsieh et al. 2008), and needs several times fewer passes."""
    partitions: int = 1
    tolerance: float | np.ndarray = TOLERANCE
    """A class has converged once a further pass would gain under this fraction of its objective."""

    @staticmethod
    def compute_centring(sums: RowSums) -> tuple[np.ndarray, float]:
        """The ``centre`` and ``spread`` of the rows."""
        centre, square = sums.first / sums.size, sums.squares / sums.size
        # Identical rows have zero variance, so any positive value is valid.
        return centre.astype(np.float32), max(square - np.sum(centre**2), 1e-6 * square) or 1.0

    def initialise(self, classes: int, warm: Iterate | None = None) -> Iterate:
        """Start from zero weights, or warm-start from a solution for some of the rows."""
        active = np.ones(classes, bool)
        zeros = np.zeros(classes)
        convergence = ConvergenceState(active, zeros, zeros, 0, zeros)
        if warm:
            return Iterate(warm.weights, convergence._replace(objective=warm.convergence.objective))
        return Iterate(np.zeros((len(self.centre) + 1, classes, BLOCK), np.float32), convergence)

    def sweep(
        self,
        iterate: Iterate,
        batches: Iterable[tuple[Packed, np.ndarray]],
        targets: np.ndarray,
        duals: np.ndarray,
    ) -> tuple[Update, np.ndarray]:
        """Step through one partition. Return its update, and the ``duals`` that it proposes.

        ``targets`` (rows, classes) holds +1, −1, or 0 to ignore; ``duals`` has that shape and
        starts at zero. Each batch comes with the indices of its rows.
        """
        convergence, start = iterate.convergence, iterate.weights[:-1]
        rows, seen, time = np.count_nonzero(targets.any(axis=1)), 0, convergence.passes + 1
        # A primal partition steps as if it were all of them, and the merge takes the mean.
        cost = self._cost * (1 if self.rule == "dual" else self.partitions / time)
        options = self.loss == "hinge", self.rule == "dual"
        rule = StepRule(cost, float(self.spread), self._bias_feature**2, *options)
        # A smaller tolerance needs a safer screen.
        drift_multiple = _DRIFT_MULTIPLE * np.maximum(-np.log10(self.tolerance) / 2, 1)
        bias = iterate.weights[-1, :, 0].astype(np.float64) * self._bias_feature
        sweep, duals = Sweep(rule, self.centre, start, bias, drift_multiple), duals.copy()
        for vectors, indices in batches:
            decay = 1 + (seen + np.arange(len(indices))) / (rows * time)
            own = duals.take(indices, axis=0)
            sweep.step(vectors, targets.take(indices, axis=0) * convergence.active, own, decay)
            duals[indices] = own
            seen += len(indices)
        change = np.zeros(iterate.weights.shape, np.float32)
        np.subtract(sweep.weights, start, out=change[:-1])
        change[-1, :, 0] = sweep.sums.bias / self._bias_feature
        return Update(change, sweep.sums.gain, sweep.sums.rise), duals

    def merge(self, iterate: Iterate, update: Update) -> Iterate:
        """Apply the summed updates of a pass, and deactivate the classes that have converged."""
        weights, (active, objective, _, passes, last_gain) = iterate
        square, inner, change_sq = _compute_inner_products(weights, update.change)
        if self.rule == "dual":
            # Summed updates overshoot where partitions agree, and their mean lags. The dual along
            # their sum is a parabola (for the logistic loss, bounded below by one). Exact line
            # search oscillates, so damp it; end on the mean, as a long step perturbs the scores.
            slope, keep = update.rise - inner, np.ones(len(active))
            step = np.clip(_DAMPING * slope / np.maximum(change_sq, 1e-30), 1 / self.partitions, 1)
            predicted = objective + step * slope - step**2 * change_sq / 2
            # Gains fall geometrically, which predicts the next. That spares a pass to confirm.
            previous = np.maximum(np.maximum(last_gain, _GAIN_MARGIN * update.gain), 1e-300)
            next_gain = update.gain * (_GAIN_MARGIN * update.gain / previous)
            active = active & (next_gain > self.tolerance * predicted)
            step = np.where(active, step, 1 / self.partitions)
            objective = objective + step * slope - step**2 * change_sq / 2
        else:
            keep = np.where(active, (passes + 1) / (passes + 2), 1)
            step = keep / self.partitions
            shift = (keep - 1) ** 2 * square + 2 * (keep - 1) * step * inner + step**2 * change_sq
            active = active & (shift > self.tolerance / 10 * square)
        mixed = np.empty_like(weights)
        _mix_weights(weights, keep.astype("f4"), update.change, step.astype("f4"), mixed)
        passes += 1
        active = active & (passes < MAX_PASSES)
        return Iterate(mixed, ConvergenceState(active, objective, step, passes, update.gain))

    def update_duals(
        self, duals: np.ndarray, proposed: np.ndarray, convergence: ConvergenceState
    ) -> np.ndarray:
        """A partition's duals after a merge. Those that stay at a bound keep their slack."""
        if self.partitions == 1:
            return proposed
        old = np.clip(duals, 0, self._cost)
        merged = old + convergence.step.astype(np.float32) * (proposed - old)
        return np.where((proposed < 0) | (proposed > self._cost), proposed, merged)

    def extract_weights(self, iterate: Iterate) -> LinearWeights:
        """The classifiers, for rows that have not been centred."""
        weights, bias = iterate.weights[:-1], iterate.weights[-1, :, 0] * self._bias_feature
        bias = bias - compute_centre_dots(weights, self.centre)
        return LinearWeights(weights, bias.astype(np.float32))

    @property
    def _bias_feature(self) -> float:
        return math.sqrt(_BIAS * self.spread)

    @property
    def _cost(self) -> float:
        """The duals' upper bound, which is exact in their float32."""
        return float(np.float32(self.c / self.spread))


@kernel
def _compute_inner_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """a·a, a·b and b·b for each class."""
    sums = np.zeros((3, a.shape[1]))
    for block in range(len(a)):
        for c in range(a.shape[1]):
            aa = ab = bb = np.float32(0)
            for v in range(BLOCK):
                x, y = a[block, c, v], b[block, c, v]
                aa, ab, bb = aa + x * x, ab + x * y, bb + y * y
            sums[0, c] += aa
            sums[1, c] += ab
            sums[2, c] += bb
    return sums


@kernel
def _mix_weights(
    a: np.ndarray, a_scale: np.ndarray, b: np.ndarray, b_scale: np.ndarray, result: np.ndarray
) -> None:
    for block in range(len(a)):
        for c in range(a.shape[1]):
            for v in range(BLOCK):
                result[block, c, v] = a_scale[c] * a[block, c, v] + b_scale[c] * b[block, c, v]
