"""The step of one (row, class) pair, and the two loops that take a batch's steps in sequence.

A dual lies between 0 and ``cost``. A value outside that range stands for the nearest bound, and its
distance from it, times r², is the pair's slack: how far the score must move before the dual does.
"""

import math
from typing import NamedTuple

import numpy as np

from dfisher.maths.linear.codes import BLOCK, decode_block
from dfisher.maths.simd import lanes
from dfisher.maths.simd.jit import REGISTER, inline, kernel
from dfisher.maths.simd.lanes import aligned_zeros, load, store


class StepRule(NamedTuple):
    """The constants of a sweep's steps."""

    cost: float
    spread: float  # r²
    bias_square: float  # the square of the bias feature
    hinge: bool
    dual: bool


class StepSums(NamedTuple):
    """Sums over the steps of each class."""

    bias: np.ndarray  # the change in the bias
    gain: np.ndarray  # in the dual objective
    rise: np.ndarray  # in the dual's separable term alone
    free_count: np.ndarray  # of duals that were strictly between their bounds
    drift: np.ndarray  # the sum of (margin − 1)² of those, which their last step had made zero


@inline
def _compute_entropy(dual: float, cost: float) -> float:
    """The logistic loss's term in the dual objective."""
    p = min(max(dual / cost, 1e-12), 1 - 1e-12)
    return -cost * (p * math.log(p) + (1 - p) * math.log(1 - p))


@inline
def _solve_logistic_dual(dual: float, margin: float, square: float, cost: float) -> float:
    """Bisect on z, the logit of the new dual, for z + margin + square (new − dual) = 0."""
    low, high = -margin - square * (cost - dual), -margin + square * dual
    while high - low > 1e-6 * max(abs(low), 1):
        z = (low + high) / 2
        if z + margin + square * (cost / (1 + math.exp(-z)) - dual) > 0:
            high = z
        else:
            low = z
    return cost / (1 + math.exp(-low))


@inline
def _compute_step(
    rule: StepRule, dual: float, margin: float, square: float, decay: float
) -> tuple[float, float, float]:
    """The step's size, the new dual, and the change in the separable term."""
    cost = rule.cost
    if not rule.dual:
        size = cost * (margin < decay) if rule.hinge else cost / (1 + math.exp(margin / decay))
        return size, dual, 0.0
    old = min(max(dual, 0), cost)
    if not rule.hinge:
        new = float(np.float32(_solve_logistic_dual(old, margin, square, cost)))
        return new - old, new, _compute_entropy(new, cost) - _compute_entropy(old, cost)
    new = float(np.float32(min(max(old + (1 - margin) / square, 0), cost)))
    if new == old and (old == 0 or old == cost):
        return 0.0, old + (1 - margin) / rule.spread, 0.0
    return new - old, new, new - old


@kernel
def step_with_gram(
    rule: StepRule,
    targets: np.ndarray,
    duals: np.ndarray,
    decay: np.ndarray,
    scores: np.ndarray,
    gram: np.ndarray,
    sums: np.ndarray,
) -> np.ndarray:
    """Return the multiple (rows, classes) of each row to add to each class's weights.

    ``scores`` are from before the batch, and ``gram`` corrects them for the preceding steps.
    ``duals`` are updated, and the fields of :class:`StepSums` are added to the rows of ``sums``.
    """
    rows, classes = targets.shape
    steps = np.zeros((rows, classes))
    for c in range(classes):
        column = scores[:, c].copy()
        for i in range(rows):
            y = targets[i, c]
            if y:
                margin, square, old = y * column[i], gram[i, i], duals[i, c]
                size, duals[i, c], rise = _compute_step(rule, old, margin, square, decay[i])
                _record_step(sums, c, rule, y, old, margin, square, size, rise)
                if size:
                    steps[i, c] = y * size
                    for j in range(rows):
                        column[j] += steps[i, c] * gram[i, j]
    return steps


@kernel
def step_directly(
    rule: StepRule,
    targets: np.ndarray,
    duals: np.ndarray,
    decay: np.ndarray,
    filled: np.ndarray,
    scales: np.ndarray,
    codes: np.ndarray,
    centre: np.ndarray,
    weights: np.ndarray,
    bias: np.ndarray,
    sums: np.ndarray,
) -> None:
    """As :func:`step_with_gram`, but each step is added to ``weights`` at once."""
    row, end = aligned_zeros(centre.size).reshape(centre.shape), 0
    for i in range(len(targets)):
        index, is_used = end, False
        for block in range(len(centre)):
            end += filled[i, block]
        for c in range(len(bias)):
            is_used |= targets[i, c] != 0
        if not is_used:
            continue
        square = rule.bias_square
        for block in range(len(centre)):
            values = load(centre, (block, 0), BLOCK) * -1
            if filled[i, block]:
                values += decode_block(codes, index, scales[index])
                index += 1
            store(row, (block, 0), values)
            square += lanes.reduce_sum(values * values)
        for c in range(len(bias)):
            y = targets[i, c]
            if y:
                total = lanes.zeros(REGISTER)
                for block in range(len(centre)):
                    products = load(weights, (block, c, 0), BLOCK) * load(row, (block, 0), BLOCK)
                    total += lanes.fold(products, REGISTER)
                margin, old = y * (lanes.reduce_sum(total) + bias[c] + sums[0, c]), duals[i, c]
                size, duals[i, c], rise = _compute_step(rule, old, margin, square, decay[i])
                _record_step(sums, c, rule, y, old, margin, square, size, rise)
                for block in range(len(centre) if size else 0):
                    change = load(row, (block, 0), BLOCK) * (y * size)
                    store(weights, (block, c, 0), load(weights, (block, c, 0), BLOCK) + change)


@inline
def _record_step(
    sums: np.ndarray,
    c: int,
    rule: StepRule,
    y: int,
    dual: float,
    margin: float,
    square: float,
    size: float,
    rise: float,
) -> None:
    """Add one step to column ``c`` of ``sums``, whose rows are the fields of :class:`StepSums`."""
    is_free = (dual > 0) & (dual < rule.cost)
    sums[0, c] += y * size * rule.bias_square
    sums[1, c] += rise - size * margin - size * size * square / 2
    sums[2, c] += rise
    sums[3, c] += is_free
    sums[4, c] += is_free * (margin - 1) ** 2


@kernel
def screen_pairs(
    rule: StepRule, targets: np.ndarray, duals: np.ndarray, limits: np.ndarray, decay: float
) -> None:
    """Zero the targets of pairs whose slack exceeds their class's limit, and reduce that slack."""
    for i in range(len(targets)):
        for c in range(len(limits)):
            dual, limit = duals[i, c], limits[c] / rule.spread
            excess = dual - min(max(dual, 0), rule.cost)
            is_skipped = (abs(excess) > limit) & (targets[i, c] != 0)
            duals[i, c] = dual - math.copysign(decay * limit, excess) if is_skipped else dual
            targets[i, c] *= not is_skipped
