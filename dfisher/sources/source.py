"""The input and the output of a source format."""

import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy import pandas as pd

from dfisher.errors import DfisherError, redact_url
from dfisher.sources import files
from dfisher.sources.archive_index import ArchiveMapper, expand_archives, map_in_threads
from dfisher.sources.containers import ARCHIVE_PATTERN
from dfisher.sources.fetch import read_files
from dfisher.sources.files import IMAGE_PATTERN
from dfisher.sources.splits import exclude_other_splits, get_directories
from dfisher.storage.filesystems import StorageOptions, decode_text, is_web, normalise_url

_MAX_ILLUSTRATIONS = 8


class Source:
    """A path, URL, pattern or DataFrame, with the storage lookups that all formats share."""

    def __init__(
        self,
        source: str | os.PathLike[str] | pd.DataFrame,
        storage_options: StorageOptions,
        labelled: bool,
        index: pa.Table | None,
        map_archives: ArchiveMapper = map_in_threads,
    ) -> None:
        self.storage_options, self.labelled, self.index = storage_options, labelled, index
        self.map_archives = map_archives
        self.frame, self.split, self.path_type = None, None, None
        if not isinstance(source, str | os.PathLike):
            if not isinstance(source, pd.DataFrame):
                raise DfisherError(
                    f"source must be a path, a URL or a DataFrame, got {type(source).__name__}."
                )
            self.frame, self.url = source, "the DataFrame"
            return
        if not os.fspath(source).strip():
            raise DfisherError(f"source must be a non-empty path or URL, got {source!r}.")
        self.url = normalise_url(source)
        match = re.fullmatch(r"(.+)#([^/#]*)", self.url)
        # A file's name may contain '#'. A web server is never sent the fragment.
        if match and (is_web(self.url) or not files.get_path_type(self.url, storage_options)):
            self.url, self.split = normalise_url(match[1]), match[2] or None
        self.path_type = files.get_path_type(self.url, storage_options)

    @property
    def name(self) -> str:
        """The form of ``url`` that may be shown and recorded."""
        return redact_url(self.url)

    @cached_property
    def root(self) -> str:
        """The directory that each ``path`` is relative to."""
        if self.path_type == "file":
            return self.name.rpartition("/")[0]
        return self.url.rstrip("/") if self.path_type else files.get_pattern_root(self.url)

    @cached_property
    def files(self) -> pa.Table:
        """The source's files, with the columns of ``Listing.images`` and a relative ``path``."""
        if self.path_type == "file":
            table = files.stat_files(pa.array([self.url]), self.storage_options)
        else:
            list_files = files.walk_directory if self.path_type else files.expand_pattern
            table = list_files(self.url, self.storage_options).sort_by("url")
        names = table["url"]
        if is_web(self.url):
            table = files.stat_web_files(table, self.storage_options)
            names = pa.array([url.partition("?")[0] for url in names.to_pylist()], pa.string())
        table = table.append_column("path", pc.utf8_slice_codeunits(names, len(self.root) + 1))
        table = table.append_column("image", files.redact_urls(table["url"]))
        return table.append_column("offset", [np.full(len(table), -1)])

    @cached_property
    def entries(self) -> pa.Table:
        """``files``, with each archive replaced by its members as if it were a directory."""
        archives = self.find_containers(ARCHIVE_PATTERN)
        # ImageNet's development kit is a compressed tar beside the tars of images.
        archives = archives.filter(~pc.match_substring(pc.field("path"), "_devkit_t12."))
        if not len(archives):
            return self.files
        members, self.index = expand_archives(
            archives, self.index, self.labelled, self.storage_options, self.map_archives
        )
        others = self.files.filter(~pc.match_substring_regex(pc.field("path"), ARCHIVE_PATTERN))
        others = others.filter(~pc.match_substring_regex(pc.field("path"), IMAGE_PATTERN))
        return pa.concat_tables([others, members], promote_options="permissive").sort_by("path")

    def find_containers(self, pattern: str) -> pa.Table:
        """The matching files of the selected split, unless the images lie unpacked beside them."""
        containers = filter_paths(self.files, pattern)
        if not len(containers):
            return containers
        images = filter_paths(self.files, IMAGE_PATTERN)
        if len(images) > _MAX_ILLUSTRATIONS or len(get_directories(images["path"]).unique()) > 1:
            return containers[:0]
        return containers.filter(exclude_other_splits(containers["path"], self.name, self.split))

    def find_entries(self, pattern: str) -> pa.Table:
        """The ``entries`` whose ``path`` matches a regular expression."""
        return filter_paths(self.entries, pattern)

    def find_nearby(self, name: str, max_levels: int) -> pa.Table:
        """The entry called ``name``, or else that file up to ``max_levels`` above ``root``."""
        if len(found := self.find_entries(rf"(^|/){re.escape(name)}$")):
            return found[:1]
        directory = self.root
        for _ in range(max_levels + 1):
            if files.get_path_type(url := f"{directory}/{name}", self.storage_options) == "file":
                return Source(url, self.storage_options, False, None).files
            if re.search("//[^/]*$", directory):  # a bucket or a host
                break
            directory = posixpath.dirname(directory)
        return found

    def locate_paths(self, paths: pa.Array | pa.ChunkedArray) -> pa.Table:
        """The entry of each of ``paths``. Where there is none, its size is -1."""
        rows = pc.index_in(paths, self.entries["path"])
        if rows.null_count:  # macOS decomposes the accents in file names.
            decomposed = (pc.utf8_normalize(each, "NFD") for each in (paths, self.entries["path"]))
            rows = pc.coalesce(rows, pc.index_in(*decomposed))
        found = self.entries.take(rows)
        urls = pc.utf8_replace_slice(paths, 0, 0, f"{self.root}/")
        defaults = {"image": urls, "url": urls, "path": paths, "offset": -1, "size": -1}
        columns = {name: pc.coalesce(found[name], value) for name, value in defaults.items()}
        return pa.table(columns | {"stamp": found["stamp"].fill_null("")})

    def read_bytes(self, entry: pa.Table) -> bytes:
        """The content of the first row of ``entry``."""
        (content,) = read_files(entry[:1], self.storage_options)
        if not isinstance(content, bytes):
            raise DfisherError(f"Cannot read {entry['image'][0]}: {content}.")
        return content

    def read_text(self, entry: pa.Table) -> str:
        return decode_text(self.read_bytes(entry), entry["image"][0].as_py())


@dataclass(frozen=True)
class Records:
    """What a format finds in a source. Several rows may describe one image."""

    table: pa.Table
    """Only ``url`` is required. Besides the columns of ``Listing.images``, it may have

    - ``labels``: a list of class names, or null if the record has no annotation;
    - ``state``: ``POSITIVE``, ``NEGATIVE`` or ``IGNORE``, for all of the row's labels;
    - ``split``: the name of the record's split;
    - ``path``: the relative path, whose directories stand in for ``labels`` and ``split``;
    - ``holdout``: whether the image is in the source's own validation split.
    """
    classes: Sequence[str] = ()
    """Classes that exist even if no record has them."""
    collection: str | None = None
    display_names: Mapping[str, str] = field(default_factory=dict)
    ignored_paths: pa.ChunkedArray | None = None
    """The files that are neither records nor annotations."""


def filter_paths(table: pa.Table, pattern: str) -> pa.Table:
    """The rows whose ``path`` matches a regular expression."""
    return table.filter(pc.match_substring_regex(table["path"], pattern))
