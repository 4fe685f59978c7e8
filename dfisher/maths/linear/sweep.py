"""One pass of coordinate steps over a partition's rows, a batch at a time.

Weights that fit the processor's cache are updated after every step. Larger ones are touched twice
a batch: once for the scores, and once to add the steps. In between, the Gram matrix of the rows'
sketches corrects each score for the preceding steps. Its error cannot move the optimum, where all
steps are zero, and a line search shortens any batch of steps that overshoots.

Most pairs of a row and a class lie far beyond the margin, and are screened out until their class's
scores may have drifted that far (shrinking, Hsieh et al. 2008).
"""

import numpy as np

from dfisher.maths.linear.codes import BLOCK, Packed
from dfisher.maths.linear.products import BATCH, Sketcher, add_rows, compute_products
from dfisher.maths.linear.steps import (
    StepRule,
    StepSums,
    screen_pairs,
    step_directly,
    step_with_gram,
)
from dfisher.maths.simd.lanes import aligned_zeros

_DIRECT_BYTES = 2**18  # of weights: within any L2 cache
_DIRECT_BATCH = 1024
_MIN_FREE_COUNT = 8  # fewer give no estimate of the drift
_MIN_GAIN_RATIO = 0.5  # of a batch's true gain to its estimated gain
_SLACK_DECAY = 0.5  # of the screening limit, for each pass that skips a pair


def is_direct(block_count: int, class_count: int) -> bool:
    """Whether the weights are small enough to update after every step."""
    return block_count * class_count * BLOCK * 4 <= _DIRECT_BYTES


class Sweep:
    """The running state of a pass: the weights, the bias for centred rows, and the sums."""

    def __init__(
        self,
        rule: StepRule,
        centre: np.ndarray,
        weights: np.ndarray,
        bias: np.ndarray,
        drift_multiple: np.ndarray,
    ) -> None:
        """Start from a copy of ``weights``. Slack over ``drift_multiple`` drifts is screened."""
        # Unlike numba, NumPy asks for huge pages, which spare most page faults.
        self.weights = aligned_zeros.py_func(weights.size).reshape(weights.shape)
        self.weights[:] = weights
        self._sums = np.zeros((len(StepSums._fields), len(bias)))
        self.sums = StepSums(*self._sums)
        self._rule, self._centre, self._bias = rule, centre, bias
        self._drift_multiple, self._is_direct = drift_multiple, is_direct(*weights.shape[:2])
        if not self._is_direct:
            self._centre_dots = compute_centre_dots(weights, centre)
            self._sketcher: Sketcher | None = None

    def step(
        self, vectors: Packed, targets: np.ndarray, duals: np.ndarray, decay: np.ndarray
    ) -> None:
        """Step through any number of rows in order. This overwrites ``targets`` and ``duals``."""
        size = _DIRECT_BATCH if self._is_direct else BATCH
        for index, batch in enumerate(vectors.split(size)):
            rows = slice(index * size, (index + 1) * size)
            arrays = targets[rows], duals[rows], decay[rows]
            if self._rule.dual and self._rule.hinge:
                screen_pairs(self._rule, *arrays[:2], self._estimate_limits(), _SLACK_DECAY)
            if self._is_direct:
                state = self._centre, self.weights, self._bias, self._sums
                step_directly(self._rule, *arrays, *batch, *state)
            else:
                self._step_batch(batch, *arrays)

    def _estimate_limits(self) -> np.ndarray:
        """The slack beyond which each class's pairs are skipped."""
        count = self.sums.free_count
        drift = np.sqrt(self.sums.drift / np.maximum(count, 1))
        return np.where(count < _MIN_FREE_COUNT, np.inf, self._drift_multiple * drift)

    def _step_batch(
        self, batch: Packed, targets: np.ndarray, duals: np.ndarray, decay: np.ndarray
    ) -> None:
        rule, start, sums = self._rule, duals.copy(), np.zeros_like(self._sums)
        self._sketcher = self._sketcher or Sketcher.from_centre(self._centre, batch)
        products, gram = compute_products(batch, self.weights, targets != 0, self._sketcher)
        scores = products + (self._bias + self.sums.bias - self._centre_dots)
        gram = gram.astype(np.float64) + rule.bias_square
        steps = step_with_gram(rule, targets, duals, decay, scores, gram, sums)
        proposal = StepSums(*sums)
        squares = self._add_rows(batch, steps) + proposal.bias**2 / rule.bias_square
        slope = proposal.rise - np.sum(steps * scores, axis=0)
        overshoots = (slope - squares / 2 < _MIN_GAIN_RATIO * proposal.gain) & (slope < squares)
        if rule.dual and overshoots.any():
            excess = np.divide(
                squares - np.maximum(slope, 0), squares, np.zeros(len(slope)), where=squares > 0
            )
            excess *= overshoots
            self._add_rows(batch, -excess * steps)
            duals -= (steps != 0) * excess * (duals - np.clip(start, 0, rule.cost))
            proposal.bias[:] *= 1 - excess
            proposal.rise[:] *= 1 - excess
        self._sums += sums

    def _add_rows(self, batch: Packed, steps: np.ndarray) -> np.ndarray:
        """Apply ``steps``, and return the squared norm of each class's change."""
        squares, centre_dots = add_rows(self.weights, batch, steps, self._centre)
        self._centre_dots += centre_dots
        return squares


def compute_centre_dots(weights: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """The product of each class's weights (blocks, classes, 128) with ``centre``."""
    return np.vecdot(weights, centre[:, None]).sum(axis=0, dtype=np.float64)
