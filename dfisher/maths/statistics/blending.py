"""The weights that blend the channels of one source."""

import numpy as np
lazy import scipy
lazy from scipy.special import expit, logsumexp

_MAX_SCORES = 500_000
_PENALTY = 2.0  # towards equal weights, in nats for a weight that moves by its own size


def fit_blend_weights(scores: list[np.ndarray], targets: np.ndarray) -> np.ndarray:
    """Weights that sum to one, for each channel's held-out scores (images, classes).

    Colour discriminates among flowers and hardly among digits. So one logistic regression, shared
    by all classes, predicts the ``targets`` from the channels' scores. Where there are few held-out
    images, the weights stay near those that give every channel the same variance.
    """
    keep = slice(None, None, -(-targets.size // _MAX_SCORES) or 1)
    known = targets[keep] != 0
    positives = (targets[keep] > 0).sum(axis=0)
    if not positives.any() or not (targets[keep] < 0).any():
        return np.full(len(scores), 1 / len(scores))
    centred = np.stack([(each[keep] - each[keep].mean(axis=0))[known] for each in scores], axis=1)
    scales = centred.std(axis=0, dtype=np.float64) + 1e-9
    x, y = centred / scales, targets[keep][known].astype(np.float64)
    odds = np.log((positives + 0.5) / (known.sum(axis=0) - positives + 0.5))
    prior = np.broadcast_to(odds, known.shape)[known]

    def compute_loss(theta: np.ndarray) -> tuple[float, np.ndarray]:
        """``theta`` is the logarithms of the weights, and then an intercept."""
        weights, deviations = np.exp(theta[:-1]), theta[:-1] - theta[:-1].mean()
        margins = y * (x @ weights + theta[-1] + prior)
        slopes = -y * expit(-margins)
        gradient = np.append(slopes @ x * weights + 2 * _PENALTY * deviations, slopes.sum())
        return np.logaddexp(0, -margins).sum() + _PENALTY * deviations @ deviations, gradient

    bounds = [(-8, 4)] * len(scores) + [(None, None)]
    theta = scipy.optimize.minimize(
        compute_loss, np.zeros(len(scores) + 1), jac=True, method="L-BFGS-B", bounds=bounds
    ).x
    logs = theta[:-1] - np.log(scales)
    return np.exp(logs - logsumexp(logs))
