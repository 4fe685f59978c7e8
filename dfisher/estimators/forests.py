"""The random forest and random ferns of Bosch et al. as estimators."""

from typing import Any, ClassVar, Literal, Self

import numpy as np
from scipy.special import softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.parallel import Parallel, delayed
from sklearn.utils.validation import validate_data

from dfisher.config.settings import ForestSettings
from dfisher.estimators import inputs
from dfisher.estimators.inputs import Matrix, Seed
from dfisher.estimators.standardiser import Standardiser
from dfisher.maths.forests.directions import draw_directions, learn_directions
from dfisher.maths.forests.growth import GrowthOptions
from dfisher.maths.forests.members import classify
from dfisher.maths.forests.splits import TrainingSample

_RIDGE_ROWS = 1024, 8192  # the minimum and maximum; the cost is cubic in them
_ROWS_PER_FEATURE = 8


class ForestClassifier(ClassifierMixin, BaseEstimator):
    """A random forest whose node tests are linear in all the features.

    ``X`` is (rows, features). Classes have equal weight, whatever their row counts.

    Parameters
    ----------
    n_estimators
        The number of trees or ferns.
    max_depth
        The depth of a tree, or the number of tests in a fern.
    tests
        ``"random"``; the best of many by ``"entropy"``; or ``"learned"`` from a ridge regression of
        each class, which suits many classes and long vectors.
    max_features
        The number of nonzero weights in a random direction. By default, a random number.
    multiply
        Multiply the members' posteriors, where the paper averages them.
    n_jobs
        The number of threads that grow members.
    random_state
        Seeds the directions and the tests.
    """

    _FERNS: ClassVar = False

    def __init__(
        self,
        n_estimators: int = 100,
        *,
        max_depth: int = 20,
        tests: Literal["random", "entropy", "learned"] = "entropy",
        max_features: int | None = None,
        multiply: bool = False,
        n_jobs: int | None = None,
        random_state: Seed = None,
    ) -> None:
        self.n_estimators = n_estimators
        self.max_depth = max_depth
        self.tests = tests
        self.max_features = max_features
        self.multiply = multiply
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Project the rows on a pool of directions, and grow each member from the responses."""
        names = {"size": "n_estimators", "depth": "max_depth", "features": "max_features"}
        with inputs.validating_parameters(self, **names):
            given = {setting: getattr(self, name) for setting, name in names.items()}
            settings = ForestSettings(
                ferns=self._FERNS, tests=self.tests, multiply=self.multiply, **given
            )
        x, y = validate_data(self, X, y, dtype=inputs.DTYPES)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        rng = inputs.create_generator(self.random_state)
        self._standardiser = Standardiser.from_sample(inputs.sample_rows(x, _RIDGE_ROWS[0], rng))
        if self.tests == "learned":
            responses = self._learn_directions(x, labels, rng)
        else:
            [self._directions] = draw_directions([x.shape[1]], settings.features or 0, rng).matrices
            responses = inputs.map_rows(self._compute_responses, x)

        growth = GrowthOptions(**settings.model_dump(exclude={"size", "features"}))
        sample = TrainingSample(responses, labels, len(self.classes_))
        grow = growth.build_grower(sample, np.arange(len(x)), int(rng.integers(2**31)))
        tasks = map(delayed(grow), range(settings.size))
        self.estimators_ = Parallel(self.n_jobs, prefer="threads")(tasks)
        return self

    def predict_proba(self, X: Any) -> Matrix:
        """The posteriors (rows, classes). A Dask array stays lazy."""
        x = inputs.validate_matrix(self, X, reset=False)
        return inputs.map_rows(self._compute_posteriors, x)

    def predict(self, X: Any) -> Matrix:
        """The likeliest class of each row."""
        x = inputs.validate_matrix(self, X, reset=False)
        return inputs.map_rows(
            lambda rows: self.classes_[self._compute_posteriors(rows).argmax(axis=1)], x
        )

    def _learn_directions(
        self, x: np.ndarray, labels: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Return the responses of ``x``, as if the directions had not seen each row."""
        rows = rng.permutation(len(x))[: np.clip(_ROWS_PER_FEATURE * x.shape[1], *_RIDGE_ROWS)]
        # The regression expects rows like square-rooted histograms: non-negative, of unit norm.
        values = self._standardiser(x[rows])
        minimum = values.min(axis=0)
        values -= minimum
        norm = float(np.linalg.norm(values)) / len(rows) ** 0.5 or 1.0
        values /= norm
        centre, scale = self._standardiser
        self._standardiser = Standardiser(centre + minimum * scale, scale * norm)
        positives = labels[rows, None] == np.arange(len(self.classes_))
        directions, corrections = learn_directions([values], positives)
        [self._directions] = directions.matrices
        responses = inputs.map_rows(self._compute_responses, x)
        responses[rows, 0] += corrections
        return responses

    def _compute_responses(self, x: np.ndarray) -> np.ndarray:
        """(rows, one channel, directions)."""
        return (self._standardiser(x) @ self._directions)[:, None]

    def _compute_posteriors(self, x: np.ndarray) -> np.ndarray:
        if not len(x):
            return np.empty((0, len(self.classes_)))
        responses = self._compute_responses(x)
        votes = classify(self.estimators_, responses, len(self.classes_)).astype(np.float64)
        if self.multiply:
            return softmax(votes * len(self.estimators_), axis=1)
        # A leaf that no training row reached favours no class.
        votes += np.maximum(1 - votes.sum(axis=1, keepdims=True), 0) / len(self.classes_)
        return votes / votes.sum(axis=1, keepdims=True)


class FernsClassifier(ForestClassifier):
    """Random ferns: every row takes all of a fern's tests. The parameters are the forest's."""

    _FERNS: ClassVar = True
