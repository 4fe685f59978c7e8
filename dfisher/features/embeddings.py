"""Precomputed embeddings as a channel: a descriptor that looks each image up by its name."""

import os
import re
import threading
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
lazy import pandas as pd

from dfisher.errors import DfisherError, redact_url
from dfisher.maths.descriptors.protocol import Descriptors
from dfisher.storage.filesystems import URL_PATTERN, normalise_url
from dfisher.storage.fingerprints import compute_fingerprint

_WHOLE_IMAGE = np.array([[0.5, 0.5, 1, 1]], np.float32)
_LOAD_LOCK = threading.Lock()  # The threads of one worker share one copy of a file.


class _Table(NamedTuple):
    rows: Mapping[str, int]
    """By the image's absolute path or URL."""
    vectors: np.ndarray
    checksum: str


@dataclass(frozen=True, kw_only=True)
class Embeddings:
    """One stored vector for each image, which the channel scales to unit length."""

    ENCODING: ClassVar = "pooled"

    file: str
    """A .npz file that every worker can read, with the arrays ``images`` and ``vectors``."""
    revision: str = ""
    """Becomes the checksum of the file's arrays."""
    length: int = 0
    """Becomes the number of values in a vector."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "file", normalise_url(self.file))
        if not (self.revision and self.length):  # A stored model has both, and needs no file yet.
            table = _load_table(self.file)
            object.__setattr__(self, "revision", table.checksum)
            object.__setattr__(self, "length", table.vectors.shape[1])

    @classmethod
    def write(
        cls, file: str | os.PathLike[str], vectors: pd.DataFrame | pd.Series | Mapping[Any, Any]
    ) -> Self:
        """Save ``vectors``, by image path, to ``file``. A DataFrame has the paths as its index."""
        try:
            is_frame = isinstance(vectors, pd.DataFrame)
            keys = vectors.index if is_frame else vectors.keys()  # type: ignore[union-attr]
            images = np.array([redact_url(normalise_url(key)) for key in keys], str)
            values = np.asarray(vectors if is_frame else [v for _, v in vectors.items()], "f4")
        except (AttributeError, TypeError, ValueError) as error:
            raise DfisherError(
                "vectors must be a DataFrame of numbers indexed by image path, or a mapping from "
                f"paths to vectors of one length ({error})."
            ) from None
        _validate_arrays(file, images, values)
        try:
            with open(normalise_url(file), "wb") as stream:
                np.savez(stream, images=images, vectors=values)
        except OSError as error:
            raise DfisherError(f"Cannot write {file} ({error}). Check the path.") from None
        return cls(file=os.fspath(file))

    def describe(self, images: Sequence[Any]) -> Iterator[Descriptors]:
        """Yield each image's vector as its only descriptor, or none if the file has no row."""
        table = _load_table(self.file)
        if table.checksum != self.revision:
            raise DfisherError(
                f"{self.file} has changed since it was given. To predict with it as it is now, use "
                "Model.replace_embeddings or --embeddings. To train, construct Embeddings again."
            )
        for image in images:
            rows = [table.rows[image.name]] if image.name in table.rows else []
            yield Descriptors(table.vectors[rows].astype(np.float32), _WHOLE_IMAGE[: len(rows)])


def _load_table(file: str) -> _Table:
    try:
        stat = Path(file).stat()
        with _LOAD_LOCK:
            return _read_table(file, stat.st_size, stat.st_mtime_ns)
    except (OSError, EOFError, KeyError, TypeError, ValueError, zipfile.BadZipFile) as error:
        raise DfisherError(
            f"Cannot read embeddings from {file} ({error}). Give a local .npz file with the arrays "
            "'images' (text) and 'vectors', as dfisher.Embeddings.write saves it."
        ) from None


@lru_cache(maxsize=4)
def _read_table(file: str, *_cache_key: int) -> _Table:
    with np.load(file) as arrays:
        images, vectors = arrays["images"], arrays["vectors"]
    _validate_arrays(file, images, vectors)
    names = [_resolve_name(image, os.path.dirname(file)) for image in images.tolist()]
    rows = {name: row for row, name in enumerate(names)}
    for row, name in enumerate(names):
        if rows[name] != row and not np.array_equal(vectors[row], vectors[rows[name]]):
            raise DfisherError(f"{file} has two different vectors for {name}. Keep one.")
    return _Table(rows, vectors, compute_fingerprint(names, vectors))


def _resolve_name(image: str, directory: str) -> str:
    path = image if re.match(URL_PATTERN, image) else os.path.join(directory, image)
    return redact_url(normalise_url(path))


def _validate_arrays(file: object, images: np.ndarray, vectors: np.ndarray) -> None:
    is_matrix = vectors.ndim == 2 and vectors.size and vectors.dtype.kind in "iuf"
    if not (is_matrix and images.dtype.kind == "U" and images.shape == vectors.shape[:1]):
        raise DfisherError(
            f"{file} needs N image paths and (N, length) numbers, got {images.dtype} of shape "
            f"{images.shape} and {vectors.dtype} of shape {vectors.shape}."
        )
    if len(invalid := images[~np.isfinite(vectors).all(axis=1)]):
        raise DfisherError(f"The vector of {invalid[0]} has NaN or infinity. Remove its row.")
