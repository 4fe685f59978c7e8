"""Aligning pairs of images by Lucas and Kanade's method: an affine transform and a gain.

Images are C-contiguous (height, width) float32, at least 2 × 2. A transform maps coordinates of
``fixed`` to those of ``moving``, as defined in `signatures`.
"""

import numpy as np

from dfisher.maths.simd.jit import inline, kernel
from dfisher.maths.simd.lanes import (
    absolute,
    aligned_zeros,
    copysign,
    floor,
    gather_pairs,
    load,
    maximum,
    minimum,
    reduce_sum,
    sqrt,
    store,
    zeros,
)

_TERM_COUNT = 9  # six of motion, then the moving image, a constant and the fixed image
_MAX_STEP = 0.15
_MIN_STEP = 0.15  # in pixels
_LANES = 16
_BLOCK_SIZE = 512  # pixels, so that their terms stay in the first-level cache
# The rows of a grid: each pixel's coordinates, 0 on the rim and 1 elsewhere, the two images, and
# whether the pixel is both off the rim and within the moving image.
_X, _Y, _INTERIOR, _FIXED, _WARPED, _INSIDE = range(6)


def compose_transforms(outer: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """Return the transforms that apply ``inner`` and then ``outer``."""
    composed = outer[..., :2] @ inner
    composed[..., 2] += outer[..., 2]
    return composed


def invert_transforms(transforms: np.ndarray) -> np.ndarray:
    """Return the inverse of each (..., 2, 3) transform."""
    linear = np.linalg.inv(transforms[..., :2])
    return np.concatenate([linear, -linear @ transforms[..., 2:]], axis=-1)


def compute_rotations(transforms: np.ndarray) -> np.ndarray:
    """Return the unsigned angle of each transform in degrees, whether or not it mirrors."""
    linear = np.abs(transforms[..., :2])
    sine, cosine = linear[..., 0, 1] + linear[..., 1, 0], linear[..., 0, 0] + linear[..., 1, 1]
    return np.degrees(np.arctan2(sine, cosine))


def compute_displacements(transforms: np.ndarray) -> np.ndarray:
    """Return the farthest that each transform moves a corner along an axis, mirroring aside."""
    return np.abs(np.abs(transforms) - np.eye(2, 3)).sum(axis=-1).max(axis=-1)


def has_unit_scale(transforms: np.ndarray) -> np.ndarray:
    """Whether each transform neither mirrors nor scales, as between frames of a fixed camera."""
    return (np.abs(transforms[..., (0, 1), (0, 1)] - 1) < 0.03).all(axis=-1)


@kernel
def refine_transform(
    fixed: np.ndarray, moving: np.ndarray, transform: np.ndarray, step_count: int
) -> np.ndarray:
    """Take Gauss-Newton steps, each of which regresses ``fixed`` on ``moving`` and its motions.

    It stops after ``step_count`` steps, or after one that moves no pixel by _MIN_STEP.
    """
    grid, refined = _make_grid(fixed), transform.copy()
    for _ in range(step_count):
        _warp_image(moving, refined, fixed.size, grid)
        step = _solve_regression(_compute_gram_matrix(grid, fixed.shape[0], fixed.shape[1]))
        movement = 0.0
        for i in range(6):
            step[i] = min(max(step[i] / max(step[6], 0.1), -_MAX_STEP), _MAX_STEP)
            movement += abs(step[i]) * fixed.shape[1 - i // 3] / 2
        for row in range(2):
            across, down = refined[row, 0], refined[row, 1]
            for column in range(3):
                refined[row, column] += across * step[column] + down * step[3 + column]
        if movement < _MIN_STEP:
            break
    return refined


@kernel
def compute_similarity(fixed: np.ndarray, moving: np.ndarray, transform: np.ndarray) -> float:
    """Return the cosine between the gradients of two aligned images, where they overlap.

    Gradients enter by their square roots, so that a frame or a horizon alone is no match.
    """
    grid = _make_grid(fixed)
    _warp_image(moving, transform, fixed.size, grid)
    product = fixed_energy = moving_energy = zeros(_LANES)
    for offset in (1, fixed.shape[1]):
        for i in range(0, fixed.size - offset, _LANES):
            j = i + offset
            weight = load(grid, (_INSIDE, i), _LANES) * load(grid, (_INSIDE, j), _LANES)
            a = (load(grid, (_FIXED, j), _LANES) - load(grid, (_FIXED, i), _LANES)) * weight
            b = (load(grid, (_WARPED, j), _LANES) - load(grid, (_WARPED, i), _LANES)) * weight
            product += copysign(sqrt(absolute(a * b)), a * b)
            fixed_energy += absolute(a)
            moving_energy += absolute(b)
    return reduce_sum(product) / np.sqrt(reduce_sum(fixed_energy) * reduce_sum(moving_energy) + 1)


@kernel
def _make_grid(fixed: np.ndarray) -> np.ndarray:
    """Return rows with a value for each pixel of ``fixed``, and at least _LANES zeros after."""
    height, width = fixed.shape
    length = (fixed.size // _LANES + 2) * _LANES
    grid = aligned_zeros(6 * length).reshape(6, length)
    for column in range(width):
        grid[_X, column] = (2 * column + 1) / width - 1
    for row in range(height):
        start, y = np.uintp(row * width), np.float32((2 * row + 1) / height - 1)
        is_interior = np.float32(0 < row < height - 1)
        for column in range(np.uintp(width)):
            grid[_X, start + column], grid[_Y, start + column] = grid[_X, column], y
            grid[_INTERIOR, start + column] = is_interior
            grid[_FIXED, start + column] = fixed[row, column]
        grid[_INTERIOR, row * width] = grid[_INTERIOR, row * width + width - 1] = 0
    return grid


@kernel
def _warp_image(image: np.ndarray, transform: np.ndarray, size: int, grid: np.ndarray) -> None:
    """Sample ``image`` bilinearly at the ``size`` pixels of ``grid``."""
    (height, width), pixels = image.shape, image.ravel()
    next_rows = pixels[width:]
    for i in range(0, size, _LANES):
        u, v = load(grid, (_X, i), _LANES), load(grid, (_Y, i), _LANES)
        x = (u * transform[0, 0] + v * transform[0, 1] + transform[0, 2] + 1) * (width / 2) - 0.5
        y = (u * transform[1, 0] + v * transform[1, 1] + transform[1, 2] + 1) * (height / 2) - 0.5
        # Clamping also replaces NaN, so that no transform reads outside the image.
        column, row = minimum(maximum(x, 0), width - 1), minimum(maximum(y, 0), height - 1)
        left, top = minimum(floor(column), width - 2), minimum(floor(row), height - 2)
        top_left, top_right = gather_pairs(pixels, top * width + left)
        bottom_left, bottom_right = gather_pairs(next_rows, top * width + left)
        upper = top_left + (column - left) * (top_right - top_left)
        lower = bottom_left + (column - left) * (bottom_right - bottom_left)
        store(grid, (_WARPED, i), upper + (row - top) * (lower - upper))
        excess = absolute(x - column) + absolute(y - row)
        store(grid, (_INSIDE, i), floor(maximum(load(grid, (_INTERIOR, i), _LANES) - excess, 0)))


@kernel
def _compute_gram_matrix(grid: np.ndarray, height: int, width: int) -> np.ndarray:
    """Return the upper triangle of the inner products of the regression's terms."""
    gram = np.zeros((_TERM_COUNT, _TERM_COUNT))
    terms = aligned_zeros(_TERM_COUNT * _BLOCK_SIZE).reshape(_TERM_COUNT, _BLOCK_SIZE)
    for start in range(width, (height - 1) * width, _BLOCK_SIZE):
        count = min(_BLOCK_SIZE, (height - 1) * width - start)
        _compute_terms(grid, height, width, start, count, terms)
        for a in range(_TERM_COUNT - 1):
            for b in range(a - a % 3, _TERM_COUNT, 3):
                first = second = third = zeros(_LANES)
                for i in range(0, count, _LANES):
                    term = load(terms, (a, i), _LANES)
                    first += term * load(terms, (b, i), _LANES)
                    second += term * load(terms, (b + 1, i), _LANES)
                    third += term * load(terms, (b + 2, i), _LANES)
                gram[a, b] += reduce_sum(first)
                gram[a, b + 1] += reduce_sum(second)
                gram[a, b + 2] += reduce_sum(third)
    return gram


@inline
def _compute_terms(
    grid: np.ndarray, height: int, width: int, start: int, count: int, terms: np.ndarray
) -> None:
    """Fill in the terms of ``count`` pixels from ``start``. They are zero outside the overlap."""
    warped, inside = grid[_WARPED], grid[_INSIDE]
    for j in range(0, count, _LANES):
        i = start + j
        weight = load(inside, i - 1, _LANES) * load(inside, i + 1, _LANES)
        weight *= load(inside, i - width, _LANES) * load(inside, i + width, _LANES)
        across = load(warped, i + 1, _LANES) - load(warped, i - 1, _LANES)
        down = load(warped, i + width, _LANES) - load(warped, i - width, _LANES)
        across, down = across * weight * (width / 4), down * weight * (height / 4)
        for first, gradient in (0, across), (3, down):
            store(terms, (first, j), gradient * load(grid, (_X, i), _LANES))
            store(terms, (first + 1, j), gradient * load(grid, (_Y, i), _LANES))
            store(terms, (first + 2, j), gradient)
        store(terms, (6, j), (load(warped, i, _LANES) - 128) * weight)
        store(terms, (7, j), weight)
        store(terms, (8, j), (load(grid, (_FIXED, i), _LANES) - 128) * weight)


@kernel
def _solve_regression(gram: np.ndarray) -> np.ndarray:
    """Return the damped least-squares coefficients that predict the last term from the others."""
    count = _TERM_COUNT - 1
    # Damping holds still the motions that the image does not constrain, as along stripes.
    damping = 1e-3 * (gram[2, 2] + gram[5, 5])
    for a in range(count):
        gram[a, a] = max(gram[a, a], 0) + 1e-2 + damping * (a < 6)
        for b in range(a + 1, count):
            factor = gram[a, b] / gram[a, a]
            for c in range(b, _TERM_COUNT):
                gram[b, c] -= factor * gram[a, c]
    solution = np.empty(count)
    for a in range(count - 1, -1, -1):
        for b in range(a + 1, count):
            gram[a, count] -= gram[a, b] * solution[b]
        solution[a] = gram[a, count] / gram[a, a]
    return solution
