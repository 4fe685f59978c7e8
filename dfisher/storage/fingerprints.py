"""Deterministic hashes of arrays and JSON values."""

import json
from typing import Any

import numpy as np
import xxhash


def compute_fingerprint(*inputs: Any) -> str:
    """Return a deterministic hash of JSON values and arrays."""

    def to_json(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return [value.dtype.str, value.shape, compute_checksum(value)]
        return value.item()  # a NumPy scalar

    return xxhash.xxh3_64_hexdigest(json.dumps(inputs, sort_keys=True, default=to_json).encode())


def view_bytes(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def compute_checksum(array: np.ndarray) -> str:
    return xxhash.xxh3_64_hexdigest(view_bytes(array).data)
