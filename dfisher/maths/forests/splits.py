"""Node tests (section 3.3), and the choice among them by information gain (equation 3)."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from dfisher.maths.simd.jit import inline, kernel

_MAX_TERMS = 128  # A learned test sums the directions of at most this many classes.


Split = tuple[np.ndarray, np.ndarray, Any]
"""One test: its columns, weights and threshold."""


class NodeTests(NamedTuple):
    """Test ``t`` passes if its terms, ``starts[t]`` to ``starts[t + 1]``, exceed its threshold."""

    starts: np.ndarray
    columns: np.ndarray
    """Each term's response."""
    weights: np.ndarray
    thresholds: np.ndarray

    @classmethod
    def from_splits(cls, tests: Sequence[Split]) -> Self:
        """Pack the results of :func:`select_split`."""
        return cls(
            np.cumsum([0, *(len(test[0]) for test in tests)]),
            np.concatenate([np.empty(0, np.uint32), *(test[0] for test in tests)]),
            np.concatenate([np.empty(0, np.float32), *(test[1] for test in tests)]),
            np.array([test[2] for test in tests], np.float32),
        )


class TrainingSample(NamedTuple):
    """The training data of a forest."""

    responses: np.ndarray
    """(N, channels, directions) float32. A test's columns count through the last two axes."""
    labels: np.ndarray
    """(N,): each row's class. The value ``classes`` marks a background row."""
    classes: int


class Candidates(NamedTuple):
    """How the candidates for one test are drawn."""

    number: int
    channels: np.ndarray
    """Each candidate reads one of these."""
    learned: bool
    refinements: int
    """How many times a learned candidate regroups its classes."""


@kernel
def project_rows(
    responses: np.ndarray, rows: np.ndarray, columns: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """``n·x`` for some ``rows`` of the ``responses`` (N, channels, directions)."""
    flat = responses.reshape(len(responses), -1)
    values = np.empty(len(rows), np.float32)
    for index, row in enumerate(rows):
        value = np.float32(0)
        for term in range(len(columns)):
            value += weights[term] * flat[row, columns[term]]
        values[index] = value
    return values


@kernel
def select_split(
    sample: TrainingSample, rows: np.ndarray, candidates: Candidates, rng: Any
) -> Split:
    """The best of some random tests on ``rows``. If none splits them, it has no columns."""
    labels, present, sizes = _renumber_labels(sample.labels[rows], sample.classes + 1)
    directions = sample.responses.shape[2]
    # n log n for every count that can arise: the logarithms would take most of the time.
    n_log_n = np.zeros(len(rows) + 1)
    for n in range(1, len(n_log_n)):
        n_log_n[n] = n * math.log(n)
    passed = np.empty(len(present), np.int64)
    best, min_entropy = (np.empty(0, np.uint32), np.empty(0, np.float32), np.float32(0)), np.inf
    for _ in range(candidates.number):
        first = candidates.channels[int(rng.random() * len(candidates.channels))] * directions
        if candidates.learned:
            columns, weights, values = _bisect_classes(
                sample, rows, labels, present, sizes, first, candidates.refinements, rng
            )
            threshold = np.float32(values.mean())
        else:
            columns = np.full(1, first + int(rng.random() * directions), np.uint32)
            weights = np.ones(1, np.float32)
            values = project_rows(sample.responses, rows, columns, weights)
            low = values.min()
            threshold = np.float32(low + rng.random() * (values.max() - low))
        passed[:] = 0
        for index, label in enumerate(labels):
            passed[label] += values[index] > threshold
        total = passed.sum()
        entropy = n_log_n[total] + n_log_n[len(rows) - total]  # equation 3, times -|Q| log 2
        for label, size in enumerate(sizes):
            entropy -= n_log_n[passed[label]] + n_log_n[size - passed[label]]
        if 0 < total < len(rows) and entropy < min_entropy:
            best, min_entropy = (columns, weights, threshold), entropy
    return best


@inline
def _renumber_labels(labels: np.ndarray, classes: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The labels as indices into the classes present, those classes, and their sizes."""
    sizes, positions = np.zeros(classes, np.int64), np.zeros(classes, np.int64)
    for label in labels:
        sizes[label] += 1
    present = np.flatnonzero(sizes)
    for position, label in enumerate(present):
        positions[label] = position
    return positions[labels], present, sizes[present]


@inline
def _bisect_classes(
    sample: TrainingSample,
    rows: np.ndarray,
    labels: np.ndarray,
    present: np.ndarray,
    sizes: np.ndarray,
    first: int,
    refinements: int,
    rng: Any,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Partition the classes at random, then move each to the side where its rows fall.

    Classes that are confused with each other end up together, which lowers the test's error.
    """
    terms = np.flatnonzero(present < sample.classes)
    for position in range(len(terms)):  # a shuffle
        other = position + int(rng.random() * (len(terms) - position))
        terms[position], terms[other] = terms[other], terms[position]
    terms = terms[:_MAX_TERMS]
    columns, weights = np.empty(len(terms), np.uint32), np.empty(len(terms), np.float32)
    for position, term in enumerate(terms):
        columns[position] = first + present[term]
        weights[position] = math.sqrt(sizes[term]) * (1 - position % 2 * 2)
    values = project_rows(sample.responses, rows, columns, weights)
    for _ in range(refinements):
        excess, mean = np.zeros(len(present)), values.mean()
        for index, label in enumerate(labels):
            excess[label] += values[index] - mean
        for position, term in enumerate(terms):
            weights[position] = math.copysign(weights[position], excess[term])
        values = project_rows(sample.responses, rows, columns, weights)
    return columns, weights, values
