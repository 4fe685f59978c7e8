"""Lists of arrays of different lengths, stored as one array and their end offsets."""

from collections.abc import Mapping, Sequence

import numpy as np


def pack(**lists: Sequence[np.ndarray]) -> dict[str, np.ndarray]:
    """Two arrays for each named list."""
    packed = {}
    for name, parts in lists.items():
        packed[name] = np.concatenate(parts)
        packed[f"{name}_ends"] = np.cumsum([len(part) for part in parts])
    return packed


def unpack(packed: Mapping[str, np.ndarray], name: str) -> list[np.ndarray]:
    """The list called ``name``, as views."""
    return np.split(packed[name], packed[f"{name}_ends"][:-1])
