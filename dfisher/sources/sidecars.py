"""Samples as WebDataset and img2dataset write them: files that share a name up to the first dot."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dfisher.sources.labels import encode_sorted

SIDECAR_PATTERN = r"(?i)\.(cls|json)$"

_LABEL_KEYS = ("label", "labels", "class", "cls")
_SUFFIX = r"\.[^./]*$"
# A field does not start with a digit, so cat.0.jpg and cat.1.jpg are two samples.
_FIELD_AND_SUFFIX = r"(\.[^./\d][^./]*)*\.[^./]*$"
_AUXILIARY = r"(?i)\.(\w+_)?(seg\w*|masks?|depth\w*|normals?|disparity|labels?|gt)\.[^./]*$"
_LOSSY = r"(?i)\.(jpe?g|webp|avif)$"


def parse_sidecar(name: str, content: bytes) -> list[str] | None:
    """The lines of a ``.cls`` file, or the labels in a ``.json`` file; None if there are none."""
    try:
        text = content.decode("utf-8-sig")
        record = json.loads(text) if name.lower().endswith(".json") else {"cls": text.splitlines()}
    except ValueError, RecursionError:
        return None
    keys = [key for key in _LABEL_KEYS if isinstance(record, dict) and key in record]
    if not keys:
        return None
    values = record[keys[0]] if isinstance(record[keys[0]], list) else [record[keys[0]]]
    if any(isinstance(value, dict | list) for value in values):
        return None
    return [label for value in values if value is not None and (label := str(value).strip())]


def match_sidecars(images: pa.ChunkedArray, sidecars: pa.ChunkedArray) -> pa.ChunkedArray:
    """For each image path, the index of its sidecar, or null. The first of two sidecars wins."""
    stems = _remove(sidecars, _SUFFIX)
    first_dot = pc.replace_substring_regex(images, r"\.[^/]*$", "")
    keys = (images, _remove(images, _SUFFIX), _remove(images, _FIELD_AND_SUFFIX), first_dot)
    return pc.coalesce(*(pc.index_in(key, stems) for key in keys))


def find_primary_images(images: pa.ChunkedArray, sidecars: pa.ChunkedArray) -> np.ndarray:
    """A mask of the paths in ``images`` that are not a sample's mask, depth map or second view."""
    is_auxiliary = np.asarray(pc.match_substring_regex(images, _AUXILIARY))
    if not (len(sidecars) or is_auxiliary.any()):
        return ~is_auxiliary
    keys, stems = _remove(images, _FIELD_AND_SUFFIX), _remove(images, _SUFFIX)
    sidecar_stems = _remove(sidecars, _SUFFIX)
    has_field = np.asarray(pc.not_equal(keys, stems))
    has_own_sidecar = has_field & np.asarray(pc.is_in(stems, sidecar_stems))
    shares_sidecar = np.asarray(pc.is_in(keys, sidecar_stems)) & ~has_own_sidecar
    is_lossless = ~np.asarray(pc.match_substring_regex(images, _LOSSY))
    samples = encode_sorted(keys)[1]
    order = np.lexsort((is_lossless, has_field, is_auxiliary, samples))
    is_first = np.zeros(len(images), bool)
    is_first[order[np.diff(samples[order], prepend=-1) != 0]] = True
    return is_first | ~(is_auxiliary | shares_sidecar)


def _remove(paths: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.replace_substring_regex(paths, pattern, "", max_replacements=1)
