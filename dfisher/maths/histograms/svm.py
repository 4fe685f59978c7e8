"""One-vs-rest SVMs, each with its own pyramid kernel (section 6.1)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np
lazy from sklearn.svm import SVC  # Scoring does not need it.

from dfisher.maths.histograms.chi_squared import HistogramTable, SparseHistograms
from dfisher.maths.histograms.kernel import Kernel, compute_distances
from dfisher.maths.histograms.pyramids import Blocks
from dfisher.maths.ragged import pack, unpack

_TOLERANCE = 1e-2  # on the margin, which is one


class BinarySvm(NamedTuple):
    """One class's SVM."""

    kernel: Kernel
    support: np.ndarray
    """(S,): which training rows are support vectors."""
    duals: np.ndarray
    """(S,): their signed multipliers."""
    bias: float

    def score(self, distances: np.ndarray) -> np.ndarray:
        """The scores (M,), given the distances (N, channels, levels, M) from the training rows."""
        return self.duals @ self.kernel(distances, self.support) + self.bias


def fit_binary_svm(
    distances: np.ndarray, signs: np.ndarray, kernel: Kernel, cost: float
) -> BinarySvm:
    """Solve the SVM for ``signs`` (N,) of 1, -1, or 0 to leave a row out.

    Few negatives become support vectors. So the solver sees a working set, extended by the rows
    that violate the margin until none is left. The answer is that of the whole problem, for a
    fraction of this class's kernel.
    """
    working = np.flatnonzero(signs > 0)
    if not len(working) or not (signs < 0).any():
        bias = 1.0 if len(working) else -1.0
        return BinarySvm(kernel, working[:0], np.empty(0, np.float32), bias)
    rows = kernel(distances, working)
    violation = 1 + rows.mean(axis=0)  # Initially, rank negatives by similarity to the positives.
    while True:
        violation[working] = violation[signs == 0] = 0
        violators = np.argsort(-violation, kind="stable")[: max(len(working), 256)]
        violators = violators[violation[violators] > _TOLERANCE]
        if not len(violators):
            break
        working = np.append(working, violators)
        rows = np.vstack([rows, kernel(distances, violators)])
        svm = SVC(C=cost, kernel="precomputed", tol=_TOLERANCE)
        svm.fit(rows[:, working], signs[working])
        duals, bias = svm.dual_coef_[0].astype(np.float32), float(svm.intercept_[0])
        violation = 1 - signs * (duals @ rows[svm.support_] + bias)
    return BinarySvm(kernel, working[svm.support_], duals, bias)


class KernelSvm(NamedTuple):
    """Every class's SVM, with the pyramids of their support vectors."""

    machines: list[BinarySvm]
    support: list[SparseHistograms]
    """One for each block of a pyramid."""

    @classmethod
    def from_machines(
        cls, machines: Sequence[BinarySvm], training: Sequence[Sequence[SparseHistograms]]
    ) -> Self:
        """Keep those of the ``training`` pyramids, given in parts, that some machine needs."""
        ends = np.cumsum([len(part[0].sums) for part in training])
        is_support = np.zeros(ends[-1], bool)
        for machine in machines:
            is_support[machine.support] = True
        renumbered, masks = np.cumsum(is_support) - 1, np.split(is_support, ends[:-1])
        machines = [svm._replace(support=renumbered[svm.support]) for svm in machines]
        blocks = zip(*training, strict=True)
        parts = ([*map(SparseHistograms.take, block, masks, strict=True)] for block in blocks)
        return cls(machines, [*map(SparseHistograms.join, parts)])

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        kernels = map(Kernel, arrays["channels"], arrays["levels"], strict=True)
        support, duals = (unpack(arrays, name) for name in ("support", "duals"))
        fields = (unpack(arrays, name) for name in SparseHistograms._fields)
        machines = map(BinarySvm, kernels, support, duals, arrays["bias"], strict=True)
        return cls(list(machines), list(map(SparseHistograms, *fields, strict=True)))

    def to_arrays(self) -> dict[str, np.ndarray]:
        kernels, support, duals, bias = zip(*self.machines, strict=True)
        channels, levels = map(np.stack, zip(*kernels, strict=True))
        blocks = dict(zip(SparseHistograms._fields, zip(*self.support, strict=True), strict=True))
        ragged = pack(support=support, duals=duals, **blocks)
        return dict(channels=channels, levels=levels, bias=np.array(bias, np.float32), **ragged)

    def score(self, blocks: Blocks) -> np.ndarray:
        """The scores (M, classes) of M pyramids."""
        tables = [HistogramTable.from_dense(block) for block in blocks]
        distances = compute_distances(self.support, tables, len(self.machines[0].kernel.channels))
        return np.stack([machine.score(distances) for machine in self.machines], axis=1)
