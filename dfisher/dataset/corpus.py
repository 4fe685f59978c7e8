"""One source's images: as they were listed, and once they are encoded."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from dfisher.config.settings import RESERVED
from dfisher.dataset.manifests import ORIGIN
from dfisher.sources.labels import Labels
from dfisher.sources.manifest import Manifest
from dfisher.storage.fingerprints import compute_fingerprint


@dataclass(frozen=True, eq=False)
class Corpus:
    """The images of one source. Every array has an entry for each row of the manifest."""

    name: str
    source: str
    manifest: Manifest
    labels: Labels
    holdout: np.ndarray
    """The source's own validation split. All false if it has none."""
    collection: str | None
    """The data set that the source is a split of, if any."""
    capped: pa.ChunkedArray = field(default_factory=lambda: pa.chunked_array([], pa.string()))
    """The names of the listed images that are beyond ``cap``, and so not ``present``."""

    @property
    def listed_count(self) -> int:
        return int(self.present.sum()) + len(self.capped)

    @property
    def present(self) -> np.ndarray:
        """False where the image has since been changed or removed, or is beyond a lowered cap."""
        return self.manifest.present

    @property
    def origin(self) -> str:
        """Where the source was first listed. Cache keys hold this, since ``source`` may move."""
        return self.manifest.metadata[ORIGIN]

    @property
    def role(self) -> str:
        """``"train"``, ``"val"``, ``"test"`` or ``"negatives"``."""
        return self.name if self.name in RESERVED else "train"


@dataclass(frozen=True, eq=False)
class Corpora:
    """Every corpus of a run, by name."""

    by_name: dict[str, Corpus]
    notes: list[str]
    """What the listing found that the report should mention."""

    def __getitem__(self, name: str) -> Corpus:
        return self.by_name[name]


@dataclass(frozen=True, eq=False)
class EncodedCorpus:
    """Where the vectors of a corpus are stored. Images are in the order of the manifest."""

    pieces: Mapping[str, tuple[str, ...]]
    """By channel, each chunk's artifact. A chunk with no usable image may have none stored."""
    identity_artifacts: tuple[str, ...]
    """Each chunk's artifact of digests and signatures."""
    digests: np.ndarray
    """(images,) uint64: a hash of each file's bytes, from which splits and orders follow."""
    usable: np.ndarray
    """(images,) bool: present, and not skipped."""
    skipped: Mapping[int, str]
    """The reason, by row."""

    def __len__(self) -> int:
        return len(self.usable)

    @property
    def directories(self) -> dict[str, str]:
        """By channel, the directory of the artifacts."""
        return {channel: names[0].rpartition("/")[0] for channel, names in self.pieces.items()}


def fingerprint_labels(labels: Labels) -> str:
    entries = labels.states.tocoo()
    indices = np.stack([entries.row, entries.col]).astype(np.int64)
    return compute_fingerprint(labels.classes, len(labels), indices, entries.data)
