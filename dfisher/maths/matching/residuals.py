"""What remains of the difference between two images after geometric and tonal alignment."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import cv2
import numpy as np

from dfisher.maths.matching.alignment import compute_displacements, refine_transform
from dfisher.maths.simd.jit import kernel

_BLUR = 1.0  # the Gaussian's sigma in pixels, which hides differences between resampling filters
_MARGIN = 3  # pixels along the overlap's boundary that are not compared
_ALIGNMENT_SIDES = (160, 56)  # the longer side at each level of the alignment
_FIT_SAMPLE_COUNT = 4096
_CLIPPED_BLACK, _CLIPPED_WHITE = 6, 245
MIN_TONE_CHANGE = 5  # grey levels, beyond the exposure drift of a fixed camera
_MIN_TONE_SLOPE = 0.4
_CHROMA_SIDE = 16
_RIDGE = 1e-2 * np.eye(4)
_RANGE_WINDOW = np.ones((5, 5), np.uint8)
_POWERS = np.vander(np.arange(256) / 128 - 1, 4)


class Pixels(Protocol):
    """A decoded image."""

    @property
    def grey(self) -> np.ndarray:
        """Luma, (height, width) uint8."""

    @property
    def rgb(self) -> np.ndarray:
        """Colour, (height, width, 3) uint8."""


@dataclass(frozen=True, eq=False)
class Residual:
    """Two images on one grid, which spans ``fixed`` at the lower resolution of the two."""

    fixed: Pixels
    moving: Pixels
    transform: np.ndarray
    """From the coordinates of ``fixed`` to those of ``moving``."""
    valid: np.ndarray
    """The pixels of the grid that both images cover."""
    difference: np.ndarray
    """``fixed`` minus ``moving``, blurred, in grey levels; zero where not valid."""
    contrast: np.ndarray
    """The range of grey levels around each pixel, in whichever image has less."""
    tone_change: float
    """Half the largest common change of grey level that brightness and contrast account for."""

    @cached_property
    def displacement(self) -> float:
        return float(compute_displacements(self.transform))

    @cached_property
    def rms(self) -> float:
        """The root mean square of the difference."""
        return cv2.norm(self.difference) / max(int(np.count_nonzero(self.valid)), 1) ** 0.5

    @cached_property
    def noise(self) -> float:
        """The standard deviation of the difference where the images are smooth."""
        valid = _sample_pixels(self.valid)
        contrast, difference = (_sample_pixels(x)[valid] for x in (self.contrast, self.difference))
        if not len(contrast):
            return 0.0
        smooth = difference[contrast <= compute_quantile(contrast, 0.25)]
        return 1.48 * compute_quantile(np.abs(smooth), 0.5)

    def compute_chroma_difference(self) -> float:
        """Return the largest difference of chroma in any cell, after allowing for exposure."""
        shape = (8 * _CHROMA_SIDE,) * 2
        fixed, moving = (cv2.resize(x.rgb, shape) for x in (self.fixed, self.moving))
        moving, inside = _warp_image(moving, self.transform, shape)
        masked = (cv2.copyTo(x, inside.view(np.uint8)) for x in (fixed, moving))
        first, second = (
            cv2.cvtColor(shrink_image(x, _CHROMA_SIDE).astype(np.float32), cv2.COLOR_RGB2YCrCb)
            for x in masked
        )
        gain = min(max((first[..., 0].sum() + 1) / (second[..., 0].sum() + 1), 0.6), 1.6)
        # Brightness scales chroma if it is a gain, and leaves it alone if it is an offset.
        return min(float(np.abs(first - g * second)[..., 1:].max()) for g in (1, gain))


def compute_residual(
    fixed: Pixels, moving: Pixels, transform: np.ndarray, shape: tuple[int, int] | None = None
) -> Residual:
    """Refine ``transform``, fit a tone curve, and subtract. ``shape`` overrides the grid's."""
    span = np.abs(transform.diagonal()[::-1])  # of fixed's height and width, in moving's
    if shape is None:
        shape = _round_shape(np.minimum(fixed.grey.shape, moving.grey.shape * span))
    moving_shape = _round_shape(np.minimum(moving.grey.shape, shape / span))
    if (moving_shape > np.multiply(moving.grey.shape, 0.95)).all():
        moving_shape = moving.grey.shape

    def subtract(fixed_grey: np.ndarray, moving_grey: np.ndarray, start: np.ndarray) -> Residual:
        first, second = _blur_image(fixed_grey, shape), _blur_image(moving_grey, moving_shape)
        refined = _align_images(first, second, start)
        second, valid = _warp_image(second, refined, shape)
        predicted = _predict_image(second, first, valid)
        contrast = cv2.min(_compute_local_range(first), _compute_local_range(predicted))
        changes = np.abs(_sample_pixels(predicted) - _sample_pixels(second))
        tone_change = compute_quantile(changes * _sample_pixels(valid), 0.95) / 2
        difference = cv2.subtract(first, predicted, np.zeros_like(first), valid.view(np.uint8))
        return Residual(fixed, moving, refined, valid, difference, contrast, tone_change)

    linear = subtract(fixed.grey, moving.grey, transform)
    if linear.tone_change < MIN_TONE_CHANGE:
        return linear
    # Editors apply a curve to each colour channel and clip it, which no function of luma does.
    first = _blur_image(fixed.rgb, shape)
    second, _ = _warp_image(_blur_image(moving.rgb, moving_shape), linear.transform, shape)
    smooth = _sample_pixels(linear.valid) / (8.0 + _sample_pixels(linear.contrast)) ** 2
    first, second = (_sample_pixels(x)[smooth > 0] for x in (first, second))
    # Clipping cannot be inverted, so the curves are fitted in both directions.
    forward, forward_error = _fit_tone_curves(first, second, smooth[smooth > 0])
    backward, backward_error = _fit_tone_curves(second, first, smooth[smooth > 0])
    if forward_error < backward_error:
        pair = cv2.cvtColor(cv2.LUT(fixed.rgb, forward), cv2.COLOR_RGB2GRAY), moving.grey
    else:
        pair = fixed.grey, cv2.cvtColor(cv2.LUT(moving.rgb, backward), cv2.COLOR_RGB2GRAY)
    curved = replace(subtract(*pair, linear.transform), tone_change=linear.tone_change)
    return min(linear, curved, key=lambda residual: residual.rms)


def compute_quantile(values: np.ndarray, fraction: float) -> float:
    """Return the value nearest to a quantile, in a tenth of the time of ``np.quantile``."""
    rank = round(fraction * (values.size - 1))
    return float(np.partition(values, rank, axis=None)[rank])


def shrink_image(image: np.ndarray, side: int) -> np.ndarray:
    """Return ``image`` at (side, side), by exact halvings, which are OpenCV's fast path."""
    halving_count = max(int(np.log2(1.5 * max(image.shape[:2]) / side)), 0)
    image = cv2.resize(image, (side << halving_count,) * 2)
    for _ in range(halving_count):
        image = cv2.resize(image, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    return image


def _align_images(fixed: np.ndarray, moving: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Align from coarse to fine."""
    pair, levels = (fixed, moving), []
    for side in _ALIGNMENT_SIDES:
        while max(pair[0].shape) > 1.5 * side and min(*pair[0].shape, *pair[1].shape) >= 24:
            pair = _halve_image(pair[0]), _halve_image(pair[1])
        levels.append(pair)
    for level in levels[:1] if pair[0] is fixed else reversed(levels):
        transform = refine_transform(*level, transform, 2)
    return transform


def _predict_image(source: np.ndarray, target: np.ndarray, valid: np.ndarray) -> np.ndarray:
    """Regress ``target`` on ``source`` and on its curvature, which models a difference of blur."""
    gram = _sum_products(source, target, valid, _choose_stride(source))
    gain, across, down, offset = np.linalg.solve(gram[:, :4] + _RIDGE, gram[:, 4]).tolist()
    weights = [[0, down, 0], [across, 1 + gain - 2 * (across + down), across], [0, down, 0]]
    return cv2.filter2D(source, -1, np.array(weights, np.float32), delta=offset)


@kernel
def _sum_products(
    source: np.ndarray, target: np.ndarray, valid: np.ndarray, stride: int
) -> np.ndarray:
    """Return the normal equations of `_predict_image`, (4, 5), from a sample of valid pixels."""
    gram = np.zeros((4, 5))
    for row in range(stride, source.shape[0] - 1, stride):
        for column in range(stride, source.shape[1] - 1, stride):
            if valid[row, column]:
                level = np.float64(source[row, column])
                across = source[row, column - 1] + source[row, column + 1] - 2 * level
                down = source[row - 1, column] + source[row + 1, column] - 2 * level
                terms = level, across, down, 1.0, target[row, column] - level
                for a in range(4):
                    for b in range(5):
                        gram[a, b] += terms[a] * terms[b]
    return gram


def _fit_tone_curves(
    levels: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, float]:
    """Fit clipped, increasing cubics that map (samples, 3) ``levels`` to ``targets``.

    Returns them as a (1, 256, 3) lookup table, and their squared error relative to the variance.
    """
    indices = np.rint(levels.T).astype(np.intp)
    design = _POWERS[indices]
    unclipped = (targets.T > _CLIPPED_BLACK) & (targets.T < _CLIPPED_WHITE)
    weighted = design.mT * (weights * (unclipped + 1e-5))[:, None]
    normal = weighted @ design
    normal += normal[:, 3:, 3:] * np.diag([1e-4, 1e-4, 1e-6, 0])
    cubics = (_POWERS @ np.linalg.solve(normal, weighted @ targets.T[..., None]))[..., 0]
    # A curve that levels off would erase an object that only one image shows.
    curves = np.maximum(np.diff(cubics, prepend=0), _MIN_TONE_SLOPE).cumsum(axis=1)
    middle = np.rint(np.average(indices, 1, weighted[:, 3], keepdims=True)).astype(np.intp)
    curves = (curves + np.take_along_axis(cubics - curves, middle, axis=1)).clip(0, 255)
    error = np.mean((np.take_along_axis(curves, indices, axis=1) - targets.T) ** 2)
    return np.rint(curves.T[None]).astype(np.uint8, order="C"), float(error / (targets.var() + 1))


def _round_shape(shape: np.ndarray) -> tuple[int, int]:
    return max(round(shape[0]), 8), max(round(shape[1]), 8)


def _warp_image(
    image: np.ndarray, transform: np.ndarray, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """Resample ``image`` on a grid, and return it with the mask of the pixels that it covers."""
    matrix, inside = _map_pixels(transform, *image.shape[:2], *shape[:2])
    flags, border = cv2.WARP_INVERSE_MAP | cv2.INTER_LINEAR, cv2.BORDER_REPLICATE
    return cv2.warpAffine(image, matrix, shape[1::-1], flags=flags, borderMode=border), inside


@kernel
def _map_pixels(
    transform: np.ndarray, image_height: int, image_width: int, height: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return ``transform`` in pixels, and the mask of the grid that is _MARGIN inside both."""
    matrix, inside = np.empty((2, 3)), np.zeros((height, width), np.bool_)
    sizes = image_width, image_height
    for axis in range(2):
        across = matrix[axis, 0] = sizes[axis] * transform[axis, 0] / width
        down = matrix[axis, 1] = sizes[axis] * transform[axis, 1] / height
        centre = (transform[axis, 2] + 1) * sizes[axis] / 2 - 0.5
        matrix[axis, 2] = centre - (across * (width - 1) + down * (height - 1)) / 2
    for row in range(_MARGIN, height - _MARGIN):
        first, last = float(_MARGIN), float(width - 1 - _MARGIN)
        for axis in range(2):
            origin, slope = matrix[axis, 1] * row + matrix[axis, 2] + 0.5, matrix[axis, 0] or 1e-12
            low, high = (_MARGIN - origin) / slope, (sizes[axis] - _MARGIN - origin) / slope
            first, last = max(first, min(low, high)), min(last, max(low, high))
        if first <= last and min(sizes) > 2 * _MARGIN:
            inside[row, int(np.ceil(first)) : int(last) + 1] = True
    return matrix, inside


def _sample_pixels(image: np.ndarray) -> np.ndarray:
    stride = _choose_stride(image)
    return image[::stride, ::stride]


def _choose_stride(image: np.ndarray) -> int:
    """Return the step of a regular sample. An odd one does not lock onto JPEG's blocks."""
    return int((image.shape[0] * image.shape[1] / _FIT_SAMPLE_COUNT) ** 0.5) | 1


def _compute_local_range(image: np.ndarray) -> np.ndarray:
    return cv2.morphologyEx(cv2.convertScaleAbs(image), cv2.MORPH_GRADIENT, _RANGE_WINDOW)


def _blur_image(image: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Return ``image`` in float32 at ``shape``, under a Gaussian of _BLUR pixels of that shape."""
    if image.shape[0] >= 2 * shape[0] or image.shape[1] >= 2 * shape[1]:
        image = cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA)
    # For a small factor, this is several times faster than resizing by area and then blurring.
    down, across = (max(image.shape[axis] / shape[axis], 1) * _BLUR for axis in (0, 1))
    side = 5 if max(down, across) < 1.2 else 9
    blurred = cv2.GaussianBlur(image.astype(np.float32), (side, side), across, sigmaY=down)
    return blurred if image.shape[:2] == shape else cv2.resize(blurred, shape[::-1])


def _halve_image(image: np.ndarray) -> np.ndarray:
    size = image.shape[1] // 2, image.shape[0] // 2
    return cv2.GaussianBlur(cv2.resize(image, size), (3, 3), 0)
