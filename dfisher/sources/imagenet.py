"""The validation labels and synset names that come with ImageNet and Tiny ImageNet."""

import io
import re
import tarfile

import pyarrow as pa
import pyarrow.compute as pc
lazy import scipy.io

from dfisher.errors import DfisherError
from dfisher.sources.labels import wrap_in_lists
from dfisher.sources.source import Source
from dfisher.sources.splits import get_directories, get_keyword
from dfisher.sources.tables import parse_fields

ANNOTATION_PATTERN = r"(^|/)(val_annotations\.txt|words\.txt|LOC_(val_solution|synset_mapping)\.)"

_SYNSET_DIRECTORY = r"(?:^|/)(?P<synset>n\d{8})(?:\.tar)?(?:/|$)"
_DEVKIT = "ILSVRC2012_devkit_t12"
_DEVKIT_FILES = ("data/meta.mat", "data/ILSVRC2012_validation_ground_truth.txt")
_MAX_LEVELS = 4  # Kaggle's images are in ILSVRC/Data/CLS-LOC/val.


def annotate_images(source: Source, images: pa.Table) -> pa.Table:
    """Add ``labels`` to ``images`` if they include validation images in no synset directory."""
    pattern = r"(?:^|/)(?P<id>(?:ILSVRC2012_)?val_\d+)\.\w+$"
    if not pc.any(pc.match_substring_regex(images["path"], pattern)).as_py():
        return images
    ids = _extract(images["path"], pattern)
    synsets = _extract(images["path"], _SYNSET_DIRECTORY)
    unsorted = images["path"].filter(pc.and_(ids.is_valid(), synsets.is_null()))
    if len(get_directories(unsorted).unique()) != 1:  # They are in class directories.
        return images
    is_tiny = "ILSVRC2012" not in unsorted[0].as_py().rpartition("/")[2]
    synset_of = _read_tiny_labels(source) if is_tiny else _read_ilsvrc_labels(source)
    if not synset_of:
        return images
    synsets = pc.coalesce(synsets, pa.array(map(synset_of.get, ids.to_pylist()), pa.string()))
    return images.append_column("labels", wrap_in_lists(synsets))


def read_synset_names(source: Source, paths: pa.ChunkedArray) -> dict[str, str]:
    """Each synset's comma-separated words, if the data set has a file of them."""
    if not pc.any(pc.match_substring_regex(paths, rf"{_SYNSET_DIRECTORY}|val_\d+\.")).as_py():
        return {}
    is_split = source.path_type == "directory" and get_keyword(source.root.rpartition("/")[2])
    file = source.find_nearby("words.txt", 1 if is_split else 0)
    if not len(file):
        file = source.find_nearby("LOC_synset_mapping.txt", _MAX_LEVELS if is_split else 0)
    lines = source.read_text(file) if len(file) else ""
    return dict(re.findall(r'\b(n\d{8})"?[ \t,;|]+"?([^\r\n\t"]*[^\s"])', lines))


def _extract(paths: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.struct_field(pc.extract_regex(paths, pattern), 0)


def _read_tiny_labels(source: Source) -> dict[str, str]:
    if not len(file := source.find_nearby("val_annotations.txt", 1)):
        return {}
    name, expected = file["image"][0].as_py(), "a file name, a synset and optionally a box"
    rows = parse_fields(source.read_text(file), name, r"(\S+) (n\d{8})(?: .*)?", expected)
    if not rows:
        raise DfisherError(f"{name} is empty. Download it again.")
    return {file_name.rpartition(".")[0]: synset for file_name, synset in rows}


def _read_ilsvrc_labels(source: Source) -> dict[str, str]:
    if len(file := source.find_nearby("LOC_val_solution.csv", _MAX_LEVELS)):
        return _parse_solution(source.read_text(file), file["image"][0].as_py())
    files = [source.find_nearby(f"{_DEVKIT}/{name}", 1) for name in _DEVKIT_FILES]
    try:
        if all(map(len, files)):
            return _parse_devkit(*map(source.read_bytes, files))
        if len(file := source.find_nearby(f"{_DEVKIT}.tar.gz", 1)):
            with tarfile.open(fileobj=io.BytesIO(source.read_bytes(file))) as tar:
                members = (tar.extractfile(f"{_DEVKIT}/{name}") for name in _DEVKIT_FILES)
                return _parse_devkit(*(member.read() for member in members if member))
    except (tarfile.TarError, EOFError, KeyError, ValueError, OSError) as error:
        raise DfisherError(f"Cannot read {_DEVKIT} ({error}). Download it again.") from error
    raise DfisherError(
        f"{source.name} holds ImageNet's validation images, whose labels come separately. Put "
        f"{_DEVKIT}.tar.gz or Kaggle's LOC_val_solution.csv beside it, or give a list of file "
        "names and labels, such as val.txt, as the source."
    )


def _parse_solution(text: str, name: str) -> dict[str, str]:
    """Each row has an image's ID and its boxes, which all begin with its synset."""
    synset_of = {}
    for number, line in enumerate(text.splitlines(), 1):
        if image_id := re.search(r"ILSVRC2012_val_\d+", line):
            if not (synset := re.search(r"\bn\d{8}\b", line)):
                raise DfisherError(f"Line {number} of {name} has no synset. Download it again.")
            synset_of[image_id[0]] = synset[0]
    if not synset_of:
        raise DfisherError(f"{name} lists no images. Download it again.")
    return synset_of


def _parse_devkit(meta: bytes, ground_truth: bytes) -> dict[str, str]:
    """Line i of ``ground_truth`` is image i's ILSVRC2012_ID, which is not in synset order."""
    synsets = scipy.io.loadmat(io.BytesIO(meta), squeeze_me=True)["synsets"]
    synset_of = dict(zip(synsets["ILSVRC2012_ID"].tolist(), synsets["WNID"].tolist(), strict=True))
    ids = map(int, ground_truth.split())
    return {f"ILSVRC2012_val_{number:08}": synset_of[id] for number, id in enumerate(ids, 1)}
