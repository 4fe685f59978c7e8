"""Average pooling: the standard aggregation of a network's features into one vector."""

import numpy as np

from dfisher.maths.descriptors.protocol import Descriptors
from dfisher.maths.float16 import widen_float16


def pool_descriptors(descriptors: Descriptors) -> np.ndarray:
    """The mean descriptor, after the class token if there is one: (1 or 2, D), of unit length."""
    groups = _group_descriptors(descriptors)
    return np.stack([scale * values.sum(axis=0) for values, scale in groups])


def compute_pooled_contributions(descriptors: Descriptors, weights: np.ndarray) -> np.ndarray:
    """The part (T,) of ``weights · pool_descriptors(...)`` that is due to each descriptor."""
    parts = _group_descriptors(descriptors)
    pairs = zip(parts, weights.reshape(len(parts), -1), strict=True)
    return np.concatenate([scale * (values @ row) for (values, scale), row in pairs])


def _group_descriptors(descriptors: Descriptors) -> list[tuple[np.ndarray, float]]:
    """The descriptors that are summed together, with the factor that equalises each sum's norm."""
    values = widen_float16(descriptors.values).astype(np.float32, copy=False)
    has_token = len(values) > 1 and (descriptors.patches[0, 2:] == 1).all()
    groups = np.split(values, [1]) if has_token else [values]
    norms = (float(np.linalg.norm(group.sum(axis=0))) * len(groups) ** 0.5 for group in groups)
    return [(g, 1 / norm if norm else 0.0) for g, norm in zip(groups, norms, strict=True)]
