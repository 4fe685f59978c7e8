"""Verifying candidate copies on the workers, which read those few images again."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dfisher.dataset.image_table import ImageTable
from dfisher.errors import BadImageError
from dfisher.execution.context import Context
from dfisher.execution.upstream import stop_if_cancelled
from dfisher.maths.matching.alignment import compute_displacements, has_unit_scale
from dfisher.maths.matching.candidates import Candidates
from dfisher.maths.matching.verification import MAX_JITTER, Edit, Neighbour, Photo, compare_photos
from dfisher.sources.decoding import decode_image
from dfisher.sources.fetch import read_files
from dfisher.sources.jpeg import read_quantisation_step
from dfisher.storage.filesystems import StorageOptions

NOT_A_COPY = -1

_QUEUES_PER_TASK = 128
_MAX_SIDE = 768
# Duplicates that are framed differently are not frames of a fixed layout, and nothing is left out
# on their account. They can be most of an augmented source, so they are compared at a lower cost.
_REFRAMED_MAX_SIDE = 250
_MIN_REFRAMED_DISPLACEMENT = 0.1


class _Batch(NamedTuple):
    """A task's input, in which images are numbered by the rows of ``listing``."""

    listing: pa.Table
    candidates: Candidates
    queues: np.ndarray
    neighbours: Candidates


def verify_candidates(
    context: Context,
    label: str,
    table: ImageTable,
    candidates: Candidates,
    queues: np.ndarray,
    neighbours: Candidates,
    *,
    duplicates: bool,
) -> np.ndarray:
    """Return each candidate's `Edit` flags, or NOT_A_COPY.

    Adjacent candidates with one value of ``queues`` are tried in order, until one is a copy.
    ``neighbours`` pairs images with others of their own corpus, and is sorted by image.
    Colours are compared only for ``duplicates``.
    """
    listing = table.listing.combine_chunks()

    def build_batch(span: slice) -> _Batch:
        pairs = candidates.take(span)
        involved = np.union1d(pairs.image, pairs.original)
        bounds = np.searchsorted(neighbours.image, [involved, involved + 1])
        nearby = neighbours.take(np.concatenate([*map(np.arange, *bounds, strict=True)]))
        rows = np.union1d(involved, nearby.original)
        pairs, nearby = (
            each._replace(
                image=np.searchsorted(rows, each.image),
                original=np.searchsorted(rows, each.original),
            )
            for each in (pairs, nearby)
        )
        return _Batch(listing.take(rows), pairs, queues[span], nearby)

    starts = _find_queue_starts(queues)[::_QUEUES_PER_TASK]
    batches = [*map(build_batch, map(slice, starts, [*starts[1:], None], strict=False))]
    task = partial(_verify_batch, context.settings.storage_options, duplicates)
    return np.concatenate([np.empty(0, np.int8), *context.map_tasks(label, task, batches)])


def _find_queue_starts(queues: np.ndarray) -> np.ndarray:
    return np.flatnonzero(np.diff(queues, prepend=-1))


def _verify_batch(storage_options: StorageOptions, duplicates: bool, batch: _Batch) -> np.ndarray:
    image, original, transform, _ = batch.candidates
    edits, starts = np.full(len(image), NOT_A_COPY, np.int8), _find_queue_starts(batch.queues)
    # Each queue's first pair is certain to be needed, so those files are read ahead.
    first_pairs = np.column_stack([image[starts], original[starts]])
    contents = read_files(batch.listing.take(first_pairs.ravel()), storage_options)
    is_reframed = duplicates & (compute_displacements(transform) > _MIN_REFRAMED_DISPLACEMENT)
    # A fixed camera does not zoom, so a zoomed copy can be confused only with frames in place.
    is_zoomed = is_reframed & ~has_unit_scale(np.abs(transform))
    in_place = batch.neighbours.take(
        compute_displacements(batch.neighbours.transform) <= MAX_JITTER
    )
    for rows, start, stop in zip(first_pairs, starts, [*starts[1:], len(image)], strict=True):
        stop_if_cancelled()
        max_side = _REFRAMED_MAX_SIDE if is_reframed[start:stop].all() else _MAX_SIDE
        neighbours = in_place if is_zoomed[start:stop].all() else batch.neighbours
        loader = _PhotoLoader(batch.listing, neighbours, storage_options, max_side, duplicates, {})
        for row in rows:
            loader.add(row, next(contents))
        for pair in range(start, stop):
            first, second = loader.load(image[pair]), loader.load(original[pair])
            if first and second:
                comparison = compare_photos(first, second, transform[pair])
                if comparison.is_copy:
                    edits[pair] = comparison.find_edits(check_colour=duplicates)
                    if edits[pair] & Edit.RECOLOURED:  # Another may have the same colours.
                        continue
                if comparison.is_conclusive:
                    break
        loader.photos.clear()  # They refer to the loader, so only this frees them promptly.
    return edits


@dataclass(frozen=True, eq=False)
class _PhotoLoader:
    """Decodes a batch's images on demand. One that can no longer be read is None."""

    listing: pa.Table
    neighbours: Candidates
    storage_options: StorageOptions
    max_side: int
    needs_colour: bool
    photos: dict[int, Photo | None]

    def add(self, row: int, content: bytes | BadImageError) -> None:
        self.photos[row] = None
        if not isinstance(content, BadImageError):
            with suppress(BadImageError):
                pixels = decode_image(content, self.max_side, self.needs_colour)
                step = read_quantisation_step(content)
                self.photos[row] = Photo(pixels, step, partial(self._list_neighbours, row))

    def load(self, row: int) -> Photo | None:
        if row not in self.photos:
            self.add(row, *read_files(self.listing.slice(row, 1), self.storage_options))
        return self.photos[row]

    def _list_neighbours(self, row: int, excluded: Photo) -> list[Neighbour]:
        image, original, transform, _ = self.neighbours
        return [
            Neighbour(partial(self.load, original[entry]), transform[entry])
            for entry in np.flatnonzero(image == row)
            if self.photos.get(original[entry]) is not excluded
        ]
