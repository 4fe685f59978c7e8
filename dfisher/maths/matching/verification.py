"""Deciding from their pixels whether two aligned images are one photograph.

They are if no local difference remains beyond what resizing and compression explain. Frames of a
fixed camera pass that test too, so an image that has such neighbours must also share with its
copy the noise that sets it apart from them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntFlag, auto
from functools import cached_property
from typing import NamedTuple

import cv2
import numpy as np

from dfisher.maths.matching.alignment import has_unit_scale, invert_transforms
from dfisher.maths.matching.residuals import (
    MIN_TONE_CHANGE,
    Pixels,
    Residual,
    compute_quantile,
    compute_residual,
    shrink_image,
)
from dfisher.maths.simd.jit import kernel

MAX_JITTER = 0.05  # in coordinates that span 2: how far a fixture or a tripod moves
_MIN_DISPLACEMENT = 0.01
_MIN_EXPOSURE_RMS = 0.25  # grey levels; saving a JPEG again with its own tables changes less
_MIN_NOISE_SIDE = 96
_MAX_FIGURE_OUTLINES = 2
_MIN_SENSOR_NOISE = 0.3
_MAX_CHROMA_DIFFERENCE = 10
_MIN_Z_SCORE = 4.0
_CELL_SIDE = 8  # in pixels, at the coarse scale


class Neighbour(NamedTuple):
    """An image that resembles a `Photo`, and that is decoded only if it is needed."""

    load: Callable[[], Photo | None]
    """Return None if the file can no longer be read."""
    transform: np.ndarray
    """From the neighbour's coordinates to the photo's."""


@dataclass(frozen=True, eq=False)
class Photo:
    """An image, with its nearest neighbours in its own corpus."""

    pixels: Pixels
    quantisation_step: float
    """The mean of a JPEG's lowest luma quantisers; 0 for other formats."""
    list_neighbours: Callable[[Photo], Sequence[Neighbour]] = lambda _: ()
    """Return them from the nearest, except for the photo given."""

    @cached_property
    def is_simple_figure(self) -> bool:
        """Whether this is a few outlines on a plain ground, as a digit or a disc is."""
        grey = self.pixels.grey
        if self.is_tiny and np.mean(np.abs(grey - np.median(grey)) < 8) > 0.6:
            return True
        small = cv2.GaussianBlur(shrink_image(grey, 96), (5, 5), 1)
        contrast = float(np.ptp(small))
        edges = cv2.Canny(small, 0.1 * contrast, 0.2 * contrast)
        if cv2.countNonZero(edges) >= 0.04 * edges.size:
            return False
        outline_count = cv2.connectedComponents(cv2.dilate(edges, np.ones((2, 2))))[0] - 1
        return outline_count <= _MAX_FIGURE_OUTLINES

    @property
    def is_tiny(self) -> bool:
        """Whether resampling errors are too large to be told from noise."""
        return min(self.pixels.grey.shape) < _MIN_NOISE_SIDE


class Edit(IntFlag):
    """How a copy differs from its original, besides size and compression."""

    MIRRORED = auto()
    MOVED = auto()
    """Shifted, cropped, padded or rotated."""
    RETONED = auto()
    RECOLOURED = auto()


class Comparison(NamedTuple):
    """How an image relates to an original."""

    is_copy: bool
    is_conclusive: bool
    """False if the image's next candidate may still match."""
    residual: Residual

    def find_edits(self, *, check_colour: bool) -> Edit:
        """Return the edits. ``check_colour`` costs decoding the colours of both images."""
        residual, max_chroma = self.residual, _MAX_CHROMA_DIFFERENCE + self.residual.tone_change
        found = {
            Edit.MIRRORED: residual.transform[0, 0] < 0,
            Edit.MOVED: residual.displacement > _MIN_DISPLACEMENT,
            Edit.RETONED: residual.tone_change >= MIN_TONE_CHANGE,
            Edit.RECOLOURED: check_colour and residual.compute_chroma_difference() > max_chroma,
        }
        return Edit(sum(edit for edit, is_found in found.items() if is_found))


def compare_photos(image: Photo, original: Photo, transform: np.ndarray) -> Comparison:
    """Verify a candidate pair. ``transform`` maps ``original`` roughly onto ``image``."""
    residual = compute_residual(original.pixels, image.pixels, transform)
    # From the same camera or template, and unedited: had it an original, that would be the nearest.
    is_sibling = (
        _have_same_encoder(image, original)
        and bool(has_unit_scale(residual.transform))
        and residual.tone_change < MIN_TONE_CHANGE
    )
    if has_local_difference(residual):
        return Comparison(False, is_sibling, residual)
    if _is_unedited(residual, _MIN_DISPLACEMENT) and residual.rms < _MIN_EXPOSURE_RMS:
        return Comparison(True, True, residual)
    # Any two discs are one another shifted and scaled, so that proves nothing.
    is_ambiguous = residual.displacement > _MIN_DISPLACEMENT and original.is_simple_figure
    shares_noise = _check_neighbours(original, image, residual, is_ambiguous)
    if shares_noise is None:
        shares_noise = _check_neighbours(image, original, residual, is_ambiguous)
    is_copy = not is_ambiguous if shares_noise is None else shares_noise
    return Comparison(
        is_copy, is_copy or is_sibling or (is_ambiguous and shares_noise is None), residual
    )


def has_local_difference(residual: Residual) -> bool:
    """Whether some region differs far more than the rest, or all of them differ much.

    Resampling and compression err in proportion to local contrast, and evenly over an image. The
    fine scale finds a scratch or a digit, and the coarse scale a faint stain.
    """
    if np.count_nonzero(residual.valid) < 0.2 * residual.valid.size:
        return True
    planes = residual.difference, residual.contrast
    errors = _compute_errors(*planes, 8 + 0.25 * residual.tone_change)
    # Fine errors gather at the few edges, while a stain may cover much of the image.
    sample = errors[::3, ::3][residual.valid[::3, ::3]]

    def exceeds_limit(error: float, fraction: float, factor: float) -> bool:
        return error > 1.1 and error > min(0.7 + factor * compute_quantile(sample, fraction), 3)

    if exceeds_limit(errors.max(), 0.97, 3.5):
        return True
    difference, contrast = map(_average_cells, planes)
    errors = np.abs(difference) / (4 + 0.5 * residual.tone_change + 0.05 * contrast)
    return bool(exceeds_limit(errors.max(), 0.8, 6))


@kernel
def _compute_errors(difference: np.ndarray, contrast: np.ndarray, floor: float) -> np.ndarray:
    """Return each pixel's absolute difference, over what its local contrast explains."""
    errors = np.empty_like(difference)
    for row in range(errors.shape[0]):
        for column in range(errors.shape[1]):
            explained = np.float32(contrast[row, column]) * np.float32(0.1) + np.float32(floor)
            errors[row, column] = abs(difference[row, column]) / explained
    return errors


@kernel
def _average_cells(plane: np.ndarray) -> np.ndarray:
    """Return the means of cells that tile ``plane``, each with sides of at least _CELL_SIDE."""
    height, width = plane.shape
    means = np.empty((height // _CELL_SIDE, width // _CELL_SIDE), np.float32)
    for i in range(means.shape[0]):
        band = plane[i * height // len(means) : (i + 1) * height // len(means)]
        sums = np.zeros(width, np.float32)
        for row in range(len(band)):
            for column in range(width):
                sums[column] += band[row, column]
        for j in range(means.shape[1]):
            cell = sums[j * width // means.shape[1] : (j + 1) * width // means.shape[1]]
            means[i, j] = cell.sum() / (len(cell) * len(band))
    return means


def _check_neighbours(
    photo: Photo, partner: Photo, residual: Residual, needs_noise: bool
) -> bool | None:
    """Whether ``partner`` copies this very exposure, or None if there are too few to confuse.

    ``residual`` compares ``photo`` and ``partner``, in either order.
    """
    if not (neighbours := photo.list_neighbours(partner)):
        return None
    same_encoder = _have_same_encoder(photo, partner)

    def is_reference(other: Photo, each: Residual) -> bool:
        if needs_noise and not _has_sensor_noise(photo, other, each):
            return False
        if has_local_difference(each):
            return (
                same_encoder
                and not photo.is_tiny
                and min(each.noise, residual.noise) > _MIN_SENSOR_NOISE
            )
        return _is_other_exposure(photo, other, each)

    # Two files alone may be copies with different histories. Three alike are a camera's frames.
    required_count = 1 if _is_other_exposure(photo, partner, residual) else 2
    if not (reference := _find_reference(photo, neighbours, is_reference, required_count)):
        return None
    if residual.fixed is not photo.pixels:
        inverse = invert_transforms(residual.transform)
        residual = compute_residual(photo.pixels, partner.pixels, inverse)
    if reference.valid.shape != residual.valid.shape:
        shape = residual.valid.shape
        reference = compute_residual(photo.pixels, reference.moving, reference.transform, shape)
    share, z_score = measure_shared_noise(residual, reference)
    # Heavy compression removes most noise, but a file from the same encoder would keep it.
    return z_score > _MIN_Z_SCORE and share > (0.7 if same_encoder else 0.12)


def _find_reference(
    photo: Photo,
    neighbours: Sequence[Neighbour],
    is_reference: Callable[[Photo, Residual], bool],
    required_count: int,
) -> Residual | None:
    """Return the residual of the nearest reference, or None if under ``required_count`` qualify."""
    references: list[Residual] = []
    for index, (load, transform) in enumerate(neighbours):
        if len(references) + len(neighbours) - index < required_count:
            break
        # Only an image of the same size could come from the same camera.
        if (other := load()) and other.pixels.grey.shape == photo.pixels.grey.shape:
            residual = compute_residual(photo.pixels, other.pixels, invert_transforms(transform))
            if is_reference(other, residual):
                references.append(residual)
            if len(references) == required_count:
                return references[0]
    return None


def measure_shared_noise(residual: Residual, reference: Residual) -> tuple[float, float]:
    """Return how much closer an image a lies to b than to b's neighbour c, and its z-score.

    ``residual`` is b − a and ``reference`` is b − c. The share, (|a − c|² − |a − b|²) / |b − c|²,
    is 1 if a is b plus any independent error, and 0 if a, b and c are three exposures.
    """
    bound, to_reference = max(4 * reference.noise, 1.5), reference.difference
    # Where c shows other content, a agrees with b whether or not they share any noise.
    differs = cv2.dilate((np.abs(to_reference) > bound).view(np.uint8), np.ones((3, 3))) > 0
    weight = (residual.valid & reference.valid & ~differs) / (1 + reference.contrast / 32) ** 2
    to_partner = residual.difference.clip(-2 * bound, 2 * bound)
    gain = weight * to_reference * (to_reference - 2 * to_partner)
    height, width = gain.shape
    side = int(np.clip(min(height, width) // 8, 1, 8))
    blocks = cv2.resize(gain, (width // side, height // side), interpolation=cv2.INTER_AREA)
    share = gain.sum() / ((weight * to_reference**2).sum() + 1e-6)
    return float(share), float(blocks.sum() / (np.linalg.norm(blocks) + 1e-6))


def _is_other_exposure(photo: Photo, other: Photo, residual: Residual) -> bool:
    """Whether ``other`` differs from ``photo`` in a way that saving it again does not explain."""
    if other.pixels.grey.shape != photo.pixels.grey.shape or residual.rms < _MIN_EXPOSURE_RMS:
        return False
    is_unedited = _have_same_encoder(photo, other) and _is_unedited(residual, MAX_JITTER)
    return is_unedited or _has_sensor_noise(photo, other, residual)


def _has_sensor_noise(photo: Photo, other: Photo, residual: Residual) -> bool:
    """Whether smooth regions differ by more than the two files' quantisers explain."""
    # A quantiser errs by its step over √12, of which the blur passes about 0.3.
    explained = 0.13 * np.hypot(photo.quantisation_step, other.quantisation_step)
    is_measurable = not photo.is_tiny and residual.tone_change < 2 * MIN_TONE_CHANGE
    return is_measurable and residual.noise > explained + 0.2 + 0.1 * residual.tone_change


def _have_same_encoder(first: Photo, second: Photo) -> bool:
    same_size = first.pixels.grey.shape == second.pixels.grey.shape
    return same_size and first.quantisation_step == second.quantisation_step


def _is_unedited(residual: Residual, max_displacement: float) -> bool:
    return (
        residual.transform[0, 0] > 0
        and residual.displacement <= max_displacement
        and residual.tone_change < 2 * MIN_TONE_CHANGE
    )
