"""The only memory layout that depends on the processor's vector width and outlives a kernel."""

from typing import Any, ClassVar, Self

import numpy as np

from dfisher.maths.simd.jit import REGISTER
from dfisher.maths.simd.lanes import aligned_zeros


class StripMatrix:
    """A matrix of 32-bit items, stored as ``values`` (strips, rows, WIDTH) in strips of columns.

    It is pickled as the plain matrix, so each process lays it out for its own vector width. It is
    neither a named tuple nor a dataclass, since Dask would serialise those field by field.
    """

    WIDTH: ClassVar = 2 * REGISTER

    def __init__(self, rows: int, columns: int, dtype: type = np.float32) -> None:
        """Allocate a matrix of zeros."""
        strips = -(-columns // self.WIDTH)
        values = aligned_zeros(strips * rows * self.WIDTH)
        self.values = values.view(dtype).reshape(strips, rows, self.WIDTH)
        self.columns, self.padding = columns, 0.0

    @classmethod
    def from_matrix(cls, matrix: np.ndarray, padding: float = 0.0) -> Self:
        """Lay out ``matrix``, with the last strip's unused columns set to ``padding``.

        Any dtype but int32 is converted to float32.
        """
        rows, columns = matrix.shape
        self = cls(rows, columns, np.int32 if matrix.dtype == np.int32 else np.float32)
        self.values[-1:, :, self.columns % cls.WIDTH or cls.WIDTH :] = self.padding = padding
        for strip, start in zip(self.values, range(0, self.columns, cls.WIDTH), strict=True):
            strip[:, : self.columns - start] = matrix[:, start : start + cls.WIDTH]
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        strips, rows, width = self.values.shape
        matrix = self.values.swapaxes(0, 1).reshape(rows, strips * width)[:, : self.columns]
        return self.from_matrix, (matrix, self.padding)
