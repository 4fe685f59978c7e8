"""Stepwise EM (Cappé and Moulines 2009) for the mixture, and for k-means as its hard limit.

Each step blends one mini-batch's statistics into a running mean, which determines the parameters.
Small batches make the early, large updates cheap. Whenever held-out likelihood stalls, the batch
doubles, which lowers the noise; a stall at the largest batch ends the fit.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from dfisher.maths.fisher.mixture import NEGLIGIBLE, Gmm, Statistics

_STEP_SIZE = 0.8  # the newest batch's weight in the running statistics
_STEPS_PER_ROUND = 5
_FIRST_BATCH, _LAST_BATCH = 32, 1024  # points per Gaussian
_SEED_POINTS = 48  # per Gaussian
_MIN_WEIGHT = 0.01  # relative to the mean weight; a Gaussian below it is reinitialised
_MAX_ROUNDS = 100
_MIN_ROUNDED_POINTS = 2048  # With fewer, rounding the mixture takes the time that it would save.


class Batch(NamedTuple):
    """One of ``parts`` equal slices of a shuffled sample, or of each of its shards."""

    part: int
    parts: int

    def select_rows(self, x: np.ndarray) -> np.ndarray:
        """This batch's rows of ``x``."""
        return x[len(x) * self.part // self.parts : len(x) * (self.part + 1) // self.parts]


class EmState(NamedTuple):
    """The state from which a fit resumes."""

    running: Statistics  # per point
    spread: np.ndarray  # (D,): the variance of the sample
    steps: int = 0
    doublings: int = 0
    score: float = -np.inf  # the mean log-likelihood of the held-out points
    done: bool = False


@dataclass(frozen=True)
class StepwiseEm:
    """The settings of a fit, and its steps."""

    gaussians: int
    variance_floor: float = 0.01
    """The minimum variance relative to the sample's, which prevents collapse on repeated points."""
    tolerance: float = 1e-3
    """A round stalls when it gains less held-out log-likelihood than this, per dimension."""
    hard: bool = False
    """k-means: equal weights, one shared variance, and each point assigned to its nearest mean."""
    last_batch: int = _LAST_BATCH
    """The points per Gaussian from which the batch stops doubling."""

    @property
    def negligible(self) -> float:
        """The posterior threshold for :meth:`Gmm.compute_statistics`."""
        return 1.0 if self.hard else NEGLIGIBLE

    def initialise(self, x: np.ndarray, seed: int) -> EmState:
        """Seed from a few rounds of k-means on the head of the shuffled points ``x`` (N, D)."""
        x = x[: _SEED_POINTS * self.gaussians]
        indices = np.random.default_rng(seed).permutation(max(len(x), self.gaussians)) % len(x)
        return self.initialise_from_means(x, x[indices[: self.gaussians]].astype(np.float64))

    def initialise_from_means(
        self, x: np.ndarray, means: np.ndarray, min_points: int = 0
    ) -> EmState:
        """As :meth:`initialise`, with the first ``means`` (K, D) given."""
        x = x[: max(_SEED_POINTS * self.gaussians, min_points)]
        spread = x.var(axis=0, dtype=np.float64)
        spread = np.maximum(spread, 1e-8 * spread.max() or 1.0)  # a constant dimension has none
        k_means = StepwiseEm(self.gaussians, hard=True)
        running = Statistics(np.ones(self.gaussians), means, means**2, 0.0)
        for _ in range(4):
            statistics = k_means.maximise(running, spread).compute_statistics(x, k_means.negligible)
            running = _split_to_fill_empty(statistics.scale(1 / len(x)))
        return EmState(running, spread)

    def maximise(self, statistics: Statistics, spread: np.ndarray) -> Gmm:
        """The M-step."""
        counts = statistics.counts
        means = statistics.first / counts[:, None]
        if self.hard:
            weights = np.full_like(counts, 1 / len(counts))
            return Gmm(weights, means, np.full_like(means, spread.mean()))
        variances = statistics.second / counts[:, None] - means**2
        variances = np.maximum(variances, self.variance_floor * spread)
        return Gmm(counts / counts.sum(), means, variances)

    def build_gmm(self, state: EmState) -> Gmm:
        """The mixture at ``state``."""
        return self.maximise(state.running, state.spread)

    def run_e_step(
        self, x: np.ndarray, held_out: np.ndarray, gmm: Gmm, batch: Batch | None
    ) -> Statistics:
        """The statistics of a ``batch`` of ``x``, or else of the ``held_out`` points.

        Rounding would disturb the held-out likelihood, and tie the distances of k-means.
        """
        rows = batch.select_rows(x) if batch else held_out
        is_exact = self.hard or not batch or len(rows) < _MIN_ROUNDED_POINTS
        return gmm.compute_statistics(rows, self.negligible, is_exact=is_exact)

    def step(self, state: EmState, batch: Statistics, step_size: float = _STEP_SIZE) -> EmState:
        """Blend in the statistics that one batch gave under ``self.build_gmm(state)``."""
        terms = state.running.scale(1 - step_size), batch.scale(step_size / batch.counts.sum())
        running = _split_to_fill_empty(Statistics.merge(terms))
        return state._replace(running=running, steps=state.steps + 1)

    def iterate_rounds(
        self, state: EmState, size: int, e_step: Callable[[Gmm, Batch | None], Statistics]
    ) -> Iterator[EmState]:
        """Fit a sample of ``size`` points, local or distributed, and yield after every round."""
        while not state.done:
            batch_size = self._get_batch_size(state)
            parts = max(round(size / batch_size), 1)
            for _ in range(_STEPS_PER_ROUND):
                batch = e_step(self.build_gmm(state), Batch(state.steps % parts, parts))
                state = self.step(state, batch, _STEP_SIZE if parts > 1 else 1)
            score = e_step(self.build_gmm(state), None).mean_log_likelihood
            stalled = bool(score - state.score < self.tolerance * len(state.spread))
            last = parts == 1 or batch_size >= self.last_batch * self.gaussians
            done = (stalled and last) or state.steps >= _MAX_ROUNDS * _STEPS_PER_ROUND
            state = state._replace(doublings=state.doublings + stalled, score=score, done=done)
            yield state

    def warm_up(self, x: np.ndarray, held_out: np.ndarray, seed: int) -> EmState:
        """Initialise, and run the rounds whose batches are small relative to the subsample ``x``.

        Computing such a batch locally takes less time than a round trip to the workers.
        """
        e_step = partial(self.run_e_step, x, held_out)
        state = self.initialise(x, seed)
        max_batch_size = min(len(x) // 2, self.last_batch * self.gaussians)
        rounds = self.iterate_rounds(state, len(x), e_step)
        while self._get_batch_size(state) < max_batch_size and not state.done:
            state = next(rounds)
        return state

    def _get_batch_size(self, state: EmState) -> int:
        return _FIRST_BATCH * self.gaussians << state.doublings


def _split_to_fill_empty(statistics: Statistics) -> Statistics:
    """Replace each Gaussian that has almost no points by half of the one with most scatter."""
    empty = np.flatnonzero(statistics.counts < _MIN_WEIGHT * statistics.counts.mean())
    if not len(empty):
        return statistics
    counts, first, second = (np.array(term) for term in statistics[:3])
    counts[empty] = 0
    for target in empty:
        occupied = np.flatnonzero(counts)
        scatter = np.maximum(second[occupied] - first[occupied] ** 2 / counts[occupied, None], 0)
        widest = scatter.sum(axis=1).argmax() if scatter.any() else counts[occupied].argmax()
        split, axis = occupied[widest], scatter[widest].argmax()
        # Each half keeps the same second moment about the old mean.
        mean = first[split, axis] / counts[split]
        shift = np.sqrt(scatter[widest, axis] * counts[split]) / 4
        for term in counts, first, second:
            term[[split, target]] = term[split] / 2
        first[[split, target], axis] += shift, -shift
        second[[split, target], axis] += 2 * mean * shift, -2 * mean * shift
    return Statistics(counts, first, second, statistics.log_likelihood)
