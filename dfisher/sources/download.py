"""The public benchmarks, fetched from their own sites and checked against published checksums."""

import os
import posixpath
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO
lazy import tarfile
lazy import zipfile

lazy import pooch

from dfisher.errors import DfisherError


@dataclass(frozen=True)
class Archive:
    url: str
    checksum: str
    inner_tar: str | None = None
    """The path of the tar, if the archive is a zip file that contains one."""


@dataclass(frozen=True)
class Benchmark:
    archives: tuple[Archive, ...]
    root: str
    """The unpacked directory that serves as a source."""


_OXFORD = "https://thor.robots.ox.ac.uk/pascal/VOC/voc2007"
_CALTECH = "https://data.caltech.edu/records"

BENCHMARKS = {
    "voc2007": Benchmark(
        (
            Archive(
                f"{_OXFORD}/VOCtrainval_06-Nov-2007.tar", "md5:c52e279531787c972589f7e41ab4ae64"
            ),
            Archive(f"{_OXFORD}/VOCtest_06-Nov-2007.tar", "md5:b6e924de25625d8de591ea690078ad9f"),
        ),
        "VOCdevkit/VOC2007",
    ),
    "caltech101": Benchmark(
        (
            Archive(
                f"{_CALTECH}/mzrjq-6wc02/files/caltech-101.zip",
                "md5:3138e1922a9193bfa496528edbbc45d0",
                "caltech-101/101_ObjectCategories.tar.gz",
            ),
        ),
        "101_ObjectCategories",
    ),
    "caltech256": Benchmark(
        (
            Archive(
                f"{_CALTECH}/nyy15-4j048/files/256_ObjectCategories.tar",
                "md5:67b4f42ca05d46448c6bb8ecd2220f6d",
            ),
        ),
        "256_ObjectCategories",
    ),
}


def download(name: str, directory: str | os.PathLike[str]) -> Path:
    """Fetch and unpack one of ``BENCHMARKS`` in ``directory``, and return its root.

    No archive is fetched twice. Once this has returned, the archives can be deleted.
    """
    if name not in BENCHMARKS:
        raise DfisherError(f"There is no benchmark {name!r}. Choose from {', '.join(BENCHMARKS)}.")
    if "://" in os.fspath(directory):
        raise DfisherError("Benchmarks are unpacked on a local disk. Name a local directory.")
    directory = Path(directory).expanduser().absolute()
    benchmark = BENCHMARKS[name]
    root = directory / benchmark.root
    complete = root / ".complete"
    if complete.exists():
        return root
    for archive in benchmark.archives:
        file = directory / posixpath.basename(archive.url)
        _fetch_archive(archive, file)
        try:
            _extract_archive(archive, file)
        except OSError as error:
            raise DfisherError(f"Cannot unpack {file} ({error}). Check the disk.") from error
    complete.touch()
    return root


def _fetch_archive(archive: Archive, file: Path) -> None:
    try:
        pooch.retrieve(archive.url, archive.checksum, file.name, file.parent)
    except ValueError as error:
        raise DfisherError(
            f"What {archive.url} sent does not match its published checksum, and was discarded. "
            "Try again."
        ) from error
    except OSError as error:  # which the errors of requests are too
        raise DfisherError(
            f"Cannot download {archive.url} ({error}). Try again, or save that file as {file} by "
            "other means and run this again."
        ) from error


def _extract_archive(archive: Archive, file: Path) -> None:
    with ExitStack() as stack:
        content: IO[bytes] = stack.enter_context(file.open("rb"))
        if archive.inner_tar:
            content = stack.enter_context(zipfile.ZipFile(content).open(archive.inner_tar))
        with tarfile.open(fileobj=content, mode="r|*") as tar:
            tar.extractall(file.parent, filter="data")
