"""The diagonal Gaussian mixture as an estimator."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np
import pydantic
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.cluster import kmeans_plusplus

from dfisher.config.settings import VocabularySettings
from dfisher.estimators import inputs
from dfisher.estimators.inputs import BadInputError, Matrix, Seed
from dfisher.estimators.standardiser import Standardiser
from dfisher.maths.fisher.em import EmState, StepwiseEm
from dfisher.maths.fisher.mixture import Gmm, Statistics

_SAMPLE = 2048  # points per Gaussian: two of the largest batches
_MIN_HOLD_OUT = 2**14  # the sample size below which no points are held out
_SEEDING = 2048  # points, and eight for each Gaussian
_MEMORY = 32  # points per Gaussian that the running statistics represent, at any batch size
_FORGETTING = 0.6  # Cappé and Moulines' exponent, which must lie above ½ and at most at 1


class _Settings(VocabularySettings):
    tol: pydantic.PositiveFloat


class MiniBatchGmm(DensityMixin, BaseEstimator):
    """A Gaussian mixture with diagonal covariances, fitted by stepwise EM.

    ``X`` is (rows, features): a NumPy array, or a Dask array, for which results stay lazy.

    Parameters
    ----------
    n_components
        The number of Gaussians, K.
    variance_floor
        The minimum variance of a Gaussian along a feature, as a fraction of the data's.
    tol
        A round of steps has stalled when it gains less log-likelihood than this, per feature.
    random_state
        Seeds the sample and the starting means.

    Attributes
    ----------
    weights_, means_, covariances_
        Shapes (K,), (K, features) and (K, features), as in a diagonal ``GaussianMixture``.
    n_iter_
        The mini-batch steps taken.
    """

    covariance_type = "diag"
    _state: EmState

    def __init__(
        self,
        n_components: int = 1,
        *,
        variance_floor: float = 1e-4,
        tol: float = 1e-3,
        random_state: Seed = None,
    ) -> None:
        self.n_components = n_components
        self.variance_floor = variance_floor
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: Any, y: None = None) -> Self:
        """Step through batches of a sample until they stall, then take one step over all rows."""
        em, x = self._build_em(), inputs.validate_matrix(self, X, reset=True)
        points = self._initialise(em, x)
        if len(points) < _MIN_HOLD_OUT:
            # Full-batch steps have no sampling noise, so a smaller gain is still significant.
            em, held_out = replace(em, tolerance=em.tolerance / 10), points
        else:
            held_out, points = np.split(points, [len(points) // 32])
        rounds = em.iterate_rounds(
            self._state, len(points), partial(em.run_e_step, points, held_out)
        )
        [self._state] = deque(rounds, maxlen=1)
        return self._run_step(em, x)

    def partial_fit(self, X: Any, y: None = None) -> Self:
        """Take one step. The first batch seeds the means, so it should be a fair sample."""
        em, first = self._build_em(), not hasattr(self, "_state")
        x = inputs.validate_matrix(self, X, reset=first)
        if first:
            self._initialise(em, x)
        elif em.gaussians != len(self.weights_):
            raise BadInputError("n_components has changed since the last batch. Call fit instead.")
        return self._run_step(em, x)

    def fit_predict(self, X: Any, y: None = None) -> Matrix:
        """Fit, and give each row's likeliest Gaussian."""
        return self.fit(X).predict(X)

    def predict(self, X: Any) -> Matrix:
        """The likeliest Gaussian of each row."""
        return self._map_log_joint(lambda log_joint: log_joint.argmax(axis=1), X)

    def predict_proba(self, X: Any) -> Matrix:
        """The posteriors (rows, K), as float32."""
        return self._map_log_joint(_compute_posteriors, X)

    def score_samples(self, X: Any) -> Matrix:
        """The log-likelihood of each row."""
        return self._map_log_joint(_compute_log_sum, X) - np.log(self._standardised[0].scale).sum()

    def score(self, X: Any, y: None = None) -> float:
        """The mean log-likelihood."""
        return float(self.score_samples(X).mean())

    def aic(self, X: Any) -> float:
        """Akaike's information criterion. Lower is better."""
        return float(2 * self._free_parameters - 2 * self.score_samples(X).sum())

    def bic(self, X: Any) -> float:
        """The Bayesian information criterion. Lower is better."""
        scores = self.score_samples(X)
        return float(np.log(len(scores)) * self._free_parameters - 2 * scores.sum())

    @property
    def _free_parameters(self) -> int:
        return 2 * self.means_.size + len(self.weights_) - 1

    @property
    def _standardised(self) -> tuple[Standardiser, Gmm]:
        return Standardiser.from_mixture(self)

    def _build_em(self) -> StepwiseEm:
        with inputs.validating_parameters(self, gaussians="n_components"):
            settings = _Settings(
                gaussians=self.n_components, variance_floor=self.variance_floor, tol=self.tol
            )
        return StepwiseEm(settings.gaussians, settings.variance_floor, settings.tol)

    def _initialise(self, em: StepwiseEm, x: Matrix) -> np.ndarray:
        """Fit the standardiser and the initial means. Return a shuffled, standardised sample."""
        if x.shape[0] < em.gaussians:
            raise BadInputError(
                f"n_samples={x.shape[0]} is too few for n_components={em.gaussians}. "
                "Give more rows, or ask for fewer components."
            )
        rng = inputs.create_generator(self.random_state)
        sample = inputs.sample_rows(x, max(_SAMPLE * em.gaussians, 4 * _MIN_HOLD_OUT), rng)
        head = sample[:_MIN_HOLD_OUT].astype(np.float64)
        self._standardiser = Standardiser.from_moments(head.mean(axis=0), head.var(axis=0))
        points, seed = self._standardiser(sample), int(rng.integers(2**31))
        # Users' clusters may lie far apart, where means drawn at random would miss some.
        candidates = points[: _SEEDING + 8 * em.gaussians].astype(np.float64)
        means, _ = kmeans_plusplus(candidates, em.gaussians, random_state=seed)
        self._state = em.initialise_from_means(points, means, min_points=_SEEDING)
        self._seen = 0
        return points

    def _run_step(self, em: StepwiseEm, x: Matrix) -> Self:
        e_step = partial(_compute_statistics, self._standardiser, em.build_gmm(self._state))
        size, seen = x.shape[0], self._seen
        step_size = min(
            (size / (size + seen)) ** _FORGETTING, size / (size + min(seen, _MEMORY * em.gaussians))
        )
        statistics = Statistics.merge(inputs.map_row_blocks(e_step, x))
        self._state, self._seen = em.step(self._state, statistics, step_size), seen + size
        gmm, (centre, scale) = em.build_gmm(self._state), self._standardiser
        self.weights_, self.means_ = gmm.weights, gmm.means * scale + centre
        self.covariances_, self.n_iter_ = gmm.variances * scale**2, self._state.steps
        return self

    def _map_log_joint(self, reduce: Callable[[np.ndarray], np.ndarray], x: Any) -> Matrix:
        x = inputs.validate_matrix(self, x, reset=False)
        return inputs.map_rows(partial(_reduce_log_joint, reduce, *self._standardised), x)


def _compute_statistics(standardiser: Standardiser, gmm: Gmm, x: np.ndarray) -> Statistics:
    return gmm.compute_statistics(standardiser(x))


def _reduce_log_joint(
    reduce: Callable[[np.ndarray], np.ndarray], standardiser: Standardiser, gmm: Gmm, x: np.ndarray
) -> np.ndarray:
    """A few rows at a time, since K may be far larger than the number of features."""
    parts = np.array_split(x, len(x) * len(gmm.weights) // 2**18 + 1)
    return np.concatenate([reduce(gmm.compute_log_joint(standardiser(part))) for part in parts])


def _exponentiate(log_joint: np.ndarray) -> np.ndarray:
    # Below −80 the exponential is subnormal, which is slow and adds nothing.
    return np.exp(np.maximum(log_joint - log_joint.max(axis=1, keepdims=True), -80))


def _compute_posteriors(log_joint: np.ndarray) -> np.ndarray:
    likelihoods = _exponentiate(log_joint)
    return likelihoods / likelihoods.sum(axis=1, keepdims=True)


def _compute_log_sum(log_joint: np.ndarray) -> np.ndarray:
    return log_joint.max(axis=1) + np.log(_exponentiate(log_joint).sum(axis=1), dtype=np.float64)
