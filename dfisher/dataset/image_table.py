"""The one table of a run's images, whatever their source or role."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
lazy from scipy import sparse

from dfisher.dataset.corpus import Corpus, EncodedCorpus
from dfisher.sources.labels import Labels
from dfisher.sources.manifest import find_chunks
from dfisher.storage.fingerprints import compute_fingerprint


@dataclass(frozen=True, eq=False)
class ImageTable:
    """The corpora end to end, sorted by name. A *mask* has one boolean for each row.

    Adding a source moves rows. So stored results index the images of a mask, never the table.
    """

    corpora: Mapping[str, Corpus]
    listing: pa.Table
    """The rows of the manifests."""
    source_indices: np.ndarray
    """Each image's index into ``corpora``."""
    labels: Labels
    """Over the classes of all corpora."""
    digests: np.ndarray
    usable: np.ndarray
    holdout: np.ndarray
    skipped: Mapping[int, str]
    duplicate_groups: np.ndarray
    """The first row, in any source, that shows the same photograph. The audit sets this."""
    copy_similarities: np.ndarray
    """Each image's similarity to the closest copy that the audit matched it with, or else 0."""
    chunk_starts: np.ndarray
    """The first row of each chunk, and then the number of rows."""
    vector_artifacts: Mapping[str, tuple[str, ...]]
    """By channel, each chunk's artifact."""
    identity_artifacts: tuple[str, ...]
    views: tuple[str, ...]

    @classmethod
    def from_corpora(
        cls,
        corpora: Mapping[str, Corpus],
        encoded: Mapping[str, EncodedCorpus],
        views: tuple[str, ...],
    ) -> Self:
        corpora = dict(sorted(corpora.items()))
        parts = [encoded[name] for name in corpora]
        offsets = np.cumsum([0, *map(len, parts)])
        classes = tuple(sorted({*corpus.labels.classes for corpus in corpora.values()}))
        states = [select_classes(corpus.labels, classes).states for corpus in corpora.values()]
        chunk_sizes = [np.diff(corpus.manifest.starts) for corpus in corpora.values()]
        return cls(
            corpora=corpora,
            listing=pa.concat_tables(
                (corpus.manifest.table for corpus in corpora.values()), promote_options="default"
            ),
            source_indices=np.repeat(np.arange(len(parts), dtype=np.int32), np.diff(offsets)),
            labels=Labels(classes, sparse.vstack(states, "csr")),
            digests=np.concatenate([part.digests for part in parts]),
            usable=np.concatenate([part.usable for part in parts]),
            holdout=np.concatenate([corpus.holdout for corpus in corpora.values()]),
            skipped={
                int(offset) + row: reason
                for offset, part in zip(offsets, parts, strict=False)
                for row, reason in part.skipped.items()
            },
            duplicate_groups=np.arange(offsets[-1]),
            copy_similarities=np.zeros(offsets[-1], np.float32),
            chunk_starts=np.concatenate([[0], *chunk_sizes]).cumsum(),
            vector_artifacts={c: tuple(*p.pieces[c] for p in parts) for c in parts[0].pieces},
            identity_artifacts=tuple(*part.identity_artifacts for part in parts),
            views=views,
        )

    def __len__(self) -> int:
        return len(self.usable)

    @property
    def max_corpus_size(self) -> int:
        return max(len(corpus.manifest) for corpus in self.corpora.values())

    def select_sources(self, *names: str) -> np.ndarray:
        """Return the mask of the usable images of the corpora named."""
        return np.isin(list(self.corpora), names)[self.source_indices] & self.usable

    def select_rows(self, rows: np.ndarray) -> np.ndarray:
        """Return the mask of ``rows``."""
        mask = np.zeros(len(self), bool)
        mask[rows] = True
        return mask

    def get_source_names(self, rows: np.ndarray) -> np.ndarray:
        return np.array(list(self.corpora), object)[self.source_indices[rows]]

    def get_groups(self, mask: np.ndarray) -> np.ndarray:
        """Number the photographs of ``mask``, whatever else the table holds."""
        _, first, groups = np.unique(
            self.duplicate_groups[mask], return_index=True, return_inverse=True
        )
        return first[groups]

    def get_paths(self, rows: np.ndarray) -> pa.ChunkedArray:
        return self.listing["image"].take(rows)

    def get_chunk_rows(self, chunk: int) -> slice:
        return slice(self.chunk_starts[chunk], self.chunk_starts[chunk + 1])

    def find_chunks(self, mask: np.ndarray) -> np.ndarray:
        """Return the chunks that hold any image of ``mask``."""
        return find_chunks(mask, self.chunk_starts)

    def sample_chunks(self, mask: np.ndarray, image_count: float, seed: int) -> np.ndarray:
        """Keep ``image_count`` images of ``mask`` or more, in whole chunks so few are read."""
        sample = np.zeros_like(mask)
        for chunk in np.random.default_rng(seed).permutation(self.find_chunks(mask)):
            rows = self.get_chunk_rows(chunk)
            sample[rows] = mask[rows]
            if (image_count := image_count - mask[rows].sum()) <= 0:
                break
        return sample

    def fingerprint_images(self, mask: np.ndarray, channels: Iterable[str] = ()) -> str:
        """Identify the images of ``mask`` and their vectors, whatever else the table holds."""
        chunks = self.find_chunks(mask)
        columns = [self.identity_artifacts, *(self.vector_artifacts[name] for name in channels)]
        return compute_fingerprint(
            [[column[chunk] for chunk in chunks] for column in columns],
            np.concatenate([mask[:0], *(mask[self.get_chunk_rows(chunk)] for chunk in chunks)]),
        )


def select_classes(labels: Labels, classes: Sequence[str]) -> Labels:
    """Return ``labels`` with the columns ``classes``. An unknown class has only negatives."""
    column_of = {name: column for column, name in enumerate(classes)}
    entries = labels.states.tocoo()
    columns = np.array([column_of.get(name, -1) for name in labels.classes], int)[entries.col]
    kept = columns >= 0
    return Labels.from_entries(
        len(labels), classes, entries.row[kept], columns[kept], entries.data[kept]
    )
