"""The one-vs-rest linear classifier as an estimator."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Self

import numpy as np
import pydantic
from scipy import sparse
from scipy.special import expit, log_expit, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, check_array, column_or_1d
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from dfisher.config.settings import ClassifierSettings
from dfisher.estimators import inputs
from dfisher.estimators.inputs import BadInputError, Matrix, Seed
from dfisher.estimators.standardiser import Standardiser
from dfisher.execution.executor import SerialExecutor
from dfisher.learners.partitions import Partition, solve_partitions
from dfisher.maths.linear.codes import BLOCK, Codes, Packed
from dfisher.maths.linear.sgd import (
    MAX_PASSES,
    TOLERANCE,
    LinearWeights,
    Loss,
    Rule,
    Solver,
)

_SAMPLE_VALUES = 2**18


class _Settings(ClassifierSettings):
    c: pydantic.PositiveFloat
    codes: Codes
    tol: pydantic.PositiveFloat


class LinearClassifier(ClassifierMixin, BaseEstimator):
    """Linear SVMs or logistic regressions, one for each class, trained together on long vectors.

    ``X`` is (rows, features): a NumPy or sparse array, or a Dask array, for which results stay
    lazy. ``y`` is a label for each row, or a (rows, classes) matrix: of 1 and 0, or of +1, −1 and
    0 for "ignore".

    Parameters
    ----------
    C
        The weight of the loss. It is divided by the rows' mean squared distance from their centre,
        so it means the same at any scale.
    loss, rule
        As a run's ``classifier`` settings.
    codes
        How rows are held in memory while training. ``"4bit"`` suits normalised Fisher vectors.
    tol
        A class is finished when another pass would gain less than this fraction of its objective.
    random_state
        Seeds the order of the rows.

    Attributes
    ----------
    coef_, intercept_
        Shapes (classes, features) and (classes,). Two classes have one row, for the second.
    n_iter_
        The passes taken.
    """

    def __init__(
        self,
        C: float = 4.0,
        *,
        loss: Loss = "hinge",
        rule: Rule = "dual",
        codes: Codes = "float32",
        tol: float = TOLERANCE,
        random_state: Seed = None,
    ) -> None:
        self.C = C
        self.loss = loss
        self.rule = rule
        self.codes = codes
        self.tol = tol
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Pack the rows, and pass over them until every class has converged."""
        with inputs.validating_parameters(self, c="C"):
            _Settings(c=self.C, loss=self.loss, rule=self.rule, codes=self.codes, tol=self.tol)
        x = inputs.validate_matrix(self, X, reset=True, accept_sparse="csr")
        targets, rng = (
            self._encode_targets(y, x.shape[0]),
            inputs.create_generator(self.random_state),
        )
        standardiser = Standardiser.from_sample(_densify(x[: max(_SAMPLE_VALUES // x.shape[1], 8)]))
        linear = self._train(
            inputs.map_row_blocks(partial(_pack_rows, standardiser, self.codes), x), targets, rng
        )

        weights = linear.weights.swapaxes(0, 1).reshape(len(linear.bias), -1)[:, : x.shape[1]]
        self.coef_ = weights / standardiser.scale if standardiser.changes_values else weights
        self.intercept_ = linear.bias.astype(np.float64)
        if standardiser.changes_values:
            self.intercept_ -= self.coef_ @ standardiser.centre
        return self

    def decision_function(self, X: Any) -> Matrix:
        """The scores (rows, classes), or (rows,) for two classes."""
        return self._map_scores(lambda scores: scores, X)

    def predict(self, X: Any) -> Matrix:
        """The best class of each row or, if ``y`` was a matrix, a matrix like it."""
        return self._map_scores(self._decide_labels, X)

    @available_if(lambda self: self.loss == "logistic")
    def predict_proba(self, X: Any) -> Matrix:
        """Each class's probability. Unless ``y`` was a matrix, a row's are scaled to sum to one."""
        return self._map_scores(self._compute_probabilities, X)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = tags.classifier_tags.multi_label = True
        return tags

    def _encode_targets(self, y: Any, rows: int) -> np.ndarray:
        """Learn the classes. Return (rows, classifiers) int8: +1, −1, or 0 to ignore."""
        if y is None:
            raise BadInputError(
                "LinearClassifier requires y to be passed, but the target y is None"
            )
        y = check_array(_densify(y), ensure_2d=False, dtype=None, input_name="y")
        if len(y) != rows:
            raise BadInputError(f"X has {rows} rows but y has {len(y)}. They must agree.")
        self._indicator_values: np.ndarray | None = None
        if y.ndim == 2 and y.shape[1] > 1:
            if not np.isin(y, (-1, 0, 1)).all() or not (y == 1).any():
                raise BadInputError("A matrix y must hold 1 and 0, or +1, -1 and 0 for ignore.")
            self.classes_ = np.arange(y.shape[1])
            self._indicator_values = np.array([-1 if y.min() < 0 else 0, 1], y.dtype)
            return (y == 1).astype(np.int8) - (y == self._indicator_values[0])
        y = column_or_1d(y, warn=True)
        check_classification_targets(y)
        self.classes_, index = np.unique(y, return_inverse=True)
        if len(self.classes_) < 2:
            raise BadInputError("y has only one class. Training needs at least two.")
        columns = np.arange(len(self.classes_) == 2, len(self.classes_))
        return np.where(index[:, None] == columns, np.int8(1), np.int8(-1))

    def _train(
        self, blocks: list[Packed], targets: np.ndarray, rng: np.random.Generator
    ) -> LinearWeights:
        starts = np.cumsum([0, *(len(block.filled) for block in blocks)])
        held_out, keys = np.zeros(len(targets), bool), rng.integers(2**63, size=len(targets))
        partition = Partition(blocks.__getitem__, starts, targets, held_out, keys)
        solver = partial(Solver, c=self.C, loss=self.loss, rule=self.rule, tolerance=self.tol)
        weights, _, self.n_iter_ = solve_partitions(SerialExecutor(), [partition], solver)
        if self.n_iter_ >= MAX_PASSES:
            warnings.warn(
                f"Not converged in {MAX_PASSES} passes. Standardise the features, or lower C.",
                ConvergenceWarning,
                stacklevel=3,
            )
        return weights

    def _map_scores(self, function: Callable[[np.ndarray], np.ndarray], x: Any) -> Matrix:
        x = inputs.validate_matrix(self, x, reset=False, accept_sparse="csr")

        def score(rows: np.ndarray) -> np.ndarray:
            scores = rows @ self.coef_.T + self.intercept_
            return function(scores[:, 0] if len(self.coef_) == 1 else scores)

        return inputs.map_rows(score, x) if inputs.is_lazy(x) else score(x)

    def _decide_labels(self, scores: np.ndarray) -> np.ndarray:
        if self._indicator_values is not None:
            return self._indicator_values[(scores > 0).astype(np.intp)]
        return self.classes_[scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0) * 1]

    def _compute_probabilities(self, scores: np.ndarray) -> np.ndarray:
        if self._indicator_values is not None:
            return expit(scores)
        if scores.ndim == 1:
            return expit(scores[:, None] * [-1, 1])
        return softmax(log_expit(scores), axis=1)


def _densify(x: Any) -> np.ndarray:
    return x.toarray() if sparse.issparse(x) else np.asarray(x)


def _pack_rows(standardiser: Standardiser, codes: Codes, rows: Any) -> Packed:
    """Rows of whole blocks are packed as one long vector, in one call."""
    rows = standardiser(_densify(rows)) if standardiser.changes_values else _densify(rows)
    if spare := -rows.shape[1] % BLOCK:
        rows = np.pad(rows, ((0, 0), (0, spare)))
    packed = Packed.from_vectors([rows], 1, rows.size, codes)
    return packed._replace(filled=packed.filled.reshape(len(rows), -1))
