"""Softmax regression from a Gram matrix.

It minimises the cross-entropy plus ``½ penalty · r² ‖W‖²``, with ``r²`` as in a ridge. The rows are
centred, and the intercept is the weight of a constant feature ``r``, so that it stays finite.
"""

import numpy as np
import scipy
from scipy import linalg
from scipy.special import log_softmax

from dfisher.maths.linear.ridge import floor_spread

_JITTER = 1e-4  # of r², on the diagonal: duplicate rows still give a definite matrix
_ROUNDING = 1e-6  # of a product in float32
_MAX_ITERATIONS = 100


def predict_softmax(
    gram: np.ndarray, targets: np.ndarray, penalty: float, products: np.ndarray
) -> np.ndarray:
    """Fit the rows of ``gram``, and return the logits of rows with these ``products`` with them.

    A row with several positive ``targets`` is shared equally among them.
    """
    means, mean_square = gram.mean(axis=0, dtype=np.float64), float(gram.diagonal().mean())
    spread = floor_spread(mean_square - means.mean(), mean_square)

    def centre_products(rows: np.ndarray) -> np.ndarray:
        shifted = rows - means
        return (shifted - shifted.mean(axis=1, keepdims=True)) / spread + 1

    matrix = centre_products(gram)
    matrix[np.diag_indices_from(matrix)] += (
        _JITTER + _ROUNDING * len(gram) ** 0.5 * mean_square / spread
    )
    features = linalg.cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)
    truth = (targets > 0) / (targets > 0).sum(axis=1, keepdims=True).clip(1)

    def compute_loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
        logs = log_softmax(features @ flat.reshape(truth.shape), axis=1)
        residuals = np.exp(logs) * truth.sum(axis=1, keepdims=True) - truth
        loss = penalty * flat @ flat / 2 - np.sum(truth * logs)
        return loss, (features.T @ residuals).ravel() + penalty * flat

    options = {"jac": True, "method": "L-BFGS-B", "options": {"maxiter": _MAX_ITERATIONS}}
    weights = scipy.optimize.minimize(compute_loss, np.zeros(truth.size), **options).x
    coefficients = linalg.solve_triangular(features.T, weights.reshape(truth.shape))
    return centre_products(products) @ coefficients
