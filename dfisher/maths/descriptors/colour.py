"""The colour descriptor of Perronnin et al., section 4.1."""

import math
from dataclasses import dataclass

import numpy as np

from dfisher.maths.descriptors.grid import CELLS, Grid
from dfisher.maths.descriptors.protocol import Image
from dfisher.maths.simd.integers import load_integers, store_integers, zero_sums
from dfisher.maths.simd.jit import kernel

_LENGTH = CELLS * CELLS * 6


@dataclass(frozen=True, kw_only=True)
class Colour(Grid):
    """96 bytes: for each of 4 × 4 cells, the means of R, G and B, then their deviations doubled."""

    root: bool = False
    """Store the square root of each deviation, which expands the range of small values."""

    def select_plane(self, image: Image) -> np.ndarray:
        return image.rgb

    def describe_scale(self, pixels: np.ndarray) -> np.ndarray:
        rows, columns = self.compute_shape(*pixels.shape[:2])
        values = np.empty((rows, columns, _LENGTH), np.uint8)
        if rows:
            cell = self.patch // CELLS
            pitch = math.gcd(cell, self.step)
            cells = _compute_moments(pixels, cell, pitch, self.root)
            _gather_cells(
                cells.view(np.uint16), cell // pitch, self.step // pitch, values.view(np.uint16)
            )
        return values.reshape(-1, _LENGTH)


@kernel
def _compute_moments(pixels: np.ndarray, cell: int, pitch: int, root: bool) -> np.ndarray:
    """The six statistics (rows, columns, 6) of each cell with its corner on a multiple of pitch."""
    height, width, _ = pixels.shape
    scanlines = pixels.reshape(height, width * 3)
    rows, columns = (height - cell) // pitch + 1, (width - cell) // pitch + 1
    cells = np.empty((rows, columns, 6), np.uint8)
    # Sums of values and of squares. A pixel is read as four lanes, of which the last is unused.
    column_sums = np.zeros((2, width * 3 + 1), np.int32)
    cell_sums = np.empty((2, columns * 3 + 1), np.int32)
    means, deviations = np.empty(columns * 3, np.uint8), np.empty(columns * 3, np.uint8)
    area = cell * cell
    for row in range(rows):
        column_sums.fill(0)
        for y in range(row * pitch, row * pitch + cell):
            for x in range(width * 3):
                column_sums[0, x] += scanlines[y, x]
                column_sums[1, x] += np.int32(scanlines[y, x]) * np.int32(scanlines[y, x])
        for column in range(columns):
            total = squares = zero_sums(4)
            for x in range(column * pitch, column * pitch + cell):
                total += load_integers(column_sums, (0, 3 * x), 4)
                squares += load_integers(column_sums, (1, 3 * x), 4)
            store_integers(cell_sums, (0, 3 * column), total)
            store_integers(cell_sums, (1, 3 * column), squares)
        for i in range(columns * 3):
            # The squares of the largest cell need all 32 bits.
            first, second = float(cell_sums[0, i]), float(np.uint32(cell_sums[1, i]))
            sigma = 2 * np.sqrt(np.float32(area * second - first * first)) / area
            means[i] = first / area + 0.5
            deviations[i] = (np.sqrt(255 * sigma) if root else sigma) + 0.5
        for column in range(columns):
            for channel in range(3):
                cells[row, column, channel] = means[3 * column + channel]
                cells[row, column, 3 + channel] = deviations[3 * column + channel]
    return cells


@kernel
def _gather_cells(cells: np.ndarray, stride: int, step: int, values: np.ndarray) -> None:
    """Copy each patch's cells to ``values``, as pairs of bytes. Distances are in units of pitch."""
    for row in range(values.shape[0]):
        for i in range(CELLS):
            line = cells[row * step + i * stride]
            for column in range(values.shape[1]):
                for j in range(CELLS):
                    x = np.uint64(column * step + j * stride)
                    for pair in range(3):
                        values[row, column, 3 * (CELLS * i + j) + pair] = line[x, pair]
