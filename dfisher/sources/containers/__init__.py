"""Files that contain many images. Each module has ``read_record``; archives list members too."""

import re

from dfisher.sources.containers import parquet, tar, zip
from dfisher.sources.files import Location
from dfisher.storage.filesystems import StorageOptions

ARCHIVES = (tar, zip)
ARCHIVE_PATTERN = rf"(?i)\.({'|'.join(module.SUFFIXES for module in ARCHIVES)})$"


def read_record(location: Location, storage_options: StorageOptions) -> bytes:
    """The bytes of one image in a container."""
    for module in (*ARCHIVES, parquet):
        if re.search(rf"(?i)\.({module.SUFFIXES})(\?.*)?$", location.url):
            return module.read_record(location, storage_options)
    raise ValueError(f"{location.url} is not a container.")
