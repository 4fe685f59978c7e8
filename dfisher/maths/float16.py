"""Widening float16, which NumPy does nine times slower than OpenCV."""

import cv2
import numpy as np


def widen_float16(values: np.ndarray) -> np.ndarray:
    """Return ``values`` (T, D) as float32 if they are float16, and otherwise unchanged."""
    if values.dtype != np.float16:
        return values
    if values.size <= 4:  # OpenCV would take it for a scalar.
        return values.astype(np.float32)
    return cv2.multiply(values, np.ones(1), dtype=cv2.CV_32F)
