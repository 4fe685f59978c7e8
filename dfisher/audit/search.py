"""Searching the stored signatures for candidate copies, on the workers. No image is read."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, Self

import numpy as np

from dfisher.dataset.image_table import ImageTable
from dfisher.execution import worker_cache
from dfisher.execution.context import CacheKey, Context
from dfisher.maths.matching.candidates import (
    Candidates,
    Scope,
    SketchIndex,
    align_candidates,
    shortlist_candidates,
)
from dfisher.maths.matching.neighbours import InvertedFile, build_inverted_file
from dfisher.maths.matching.signatures import SIGNATURE_BYTES, Views, compute_views
from dfisher.storage.artifacts import Arrays
from dfisher.storage.store import Store

_MIN_CHUNKS_PER_TASK = 32
_MAX_TASK_COUNT = 64  # A task may read every original's signature, so tasks are few.


class _Signatures(NamedTuple):
    """Where the signatures of some images are stored, chunk by chunk."""

    store: Store
    artifacts: list[str]
    masks: list[np.ndarray]

    @classmethod
    def from_mask(cls, store: Store, table: ImageTable, mask: np.ndarray) -> Self:
        chunks = table.find_chunks(mask)
        artifacts = [table.identity_artifacts[chunk] for chunk in chunks]
        return cls(store, artifacts, [mask[table.get_chunk_rows(chunk)] for chunk in chunks])

    def read(self, indices: np.ndarray | None = None) -> np.ndarray:
        """Return the signatures of all the images, or of those at the sorted ``indices``."""
        starts = np.cumsum([0, *map(np.count_nonzero, self.masks)])
        indices = np.arange(starts[-1]) if indices is None else indices
        bounds = np.searchsorted(indices, starts)
        signatures = np.empty((len(indices), SIGNATURE_BYTES), np.uint8)
        for chunk in np.flatnonzero(np.diff(bounds)):
            span = slice(bounds[chunk], bounds[chunk + 1])
            stored = worker_cache.read(self.store, self.artifacts[chunk])["signatures"]
            signatures[span] = stored[self.masks[chunk].nonzero()[0][indices[span] - starts[chunk]]]
        return signatures


def find_candidates(
    context: Context,
    label: str,
    table: ImageTable,
    images: np.ndarray,
    originals: np.ndarray,
    scope: Scope,
) -> Candidates:
    """Pair each of ``images`` with the ``originals`` that it resembles, the likeliest first.

    Both are masks, and the result holds rows of the table. No image is paired with itself.
    """
    if not (images.any() and originals.any()):
        return Candidates.concatenate([])
    index = _store_index(context, label, table, originals)

    def search() -> Arrays:
        known = _Signatures.from_mask(context.store, table, originals)
        task = partial(_search_index, index, known, scope, np.array_equal(images, originals))
        return Candidates.concatenate(
            _map_signatures(context, label, task, table, images)
        )._asdict()

    fingerprints = [*map(table.fingerprint_images, (images, originals))]
    key = CacheKey("audits", {"candidates": fingerprints, "scope": list(scope)})
    found = Candidates(**context.cache_arrays(label, key, search))
    return found._replace(
        image=np.flatnonzero(images)[found.image],
        original=np.flatnonzero(originals)[found.original],
    )


def _store_index(context: Context, label: str, table: ImageTable, mask: np.ndarray) -> str:
    """Index the images of ``mask`` unless that is stored, and return the artifact's name."""

    def build(_: object) -> None:
        parts = _map_signatures(context, label, _compute_views, table, mask)
        image, transform, sketch = map(np.concatenate, zip(*parts, strict=True))
        arrays = build_inverted_file(sketch)._asdict() | {"image": image, "transform": transform}
        context.store.write(key.directory, arrays)

    key = CacheKey("audits", {"index": table.fingerprint_images(mask)})
    context.run_stage(label, [key], build)
    return key.directory


def _map_signatures[T](
    context: Context,
    label: str,
    task: Callable[[tuple[int, _Signatures]], T],
    table: ImageTable,
    mask: np.ndarray,
) -> list[T]:
    """Run ``task`` on runs of the images of ``mask``, each with the index of its first."""
    store, artifacts, masks = _Signatures.from_mask(context.store, table, mask)
    size = max(_MIN_CHUNKS_PER_TASK, -(-len(masks) // _MAX_TASK_COUNT))
    starts = np.cumsum([0, *map(np.count_nonzero, masks)])
    items = [
        (starts[i], _Signatures(store, artifacts[i : i + size], masks[i : i + size]))
        for i in range(0, len(masks), size)
    ]
    return context.map_tasks(label, task, items)


def _compute_views(item: tuple[int, _Signatures]) -> Views:
    start, images = item
    views = compute_views(images.read())
    return views._replace(image=start + views.image)


def _search_index(
    index_name: str,
    originals: _Signatures,
    scope: Scope,
    is_self_search: bool,
    item: tuple[int, _Signatures],
) -> Candidates:
    start, images = item
    arrays = dict(worker_cache.read(originals.store, index_name))
    image, transform = arrays.pop("image"), arrays.pop("transform")
    signatures = images.read()
    own_indices = start + np.arange(len(signatures)) if is_self_search else None
    index = SketchIndex(InvertedFile(**arrays), image, transform)
    shortlist = shortlist_candidates(signatures, index, scope, own_indices)
    needed, positions = np.unique(shortlist.original, return_inverse=True)
    found = align_candidates(
        shortlist._replace(original=positions), signatures, originals.read(needed), scope
    )
    return found._replace(image=start + found.image, original=needed[found.original])
