"""Source formats. Each has ``list_records(source)``, which returns None for other formats."""

from dfisher.sources.formats import embedded, image_files, manifests, voc
from dfisher.sources.source import Records, Source

FORMATS = (embedded, manifests, voc, image_files)


def list_records(source: Source) -> Records:
    """List with the first format that recognises ``source``. The last one never returns None."""
    return next(records for module in FORMATS if (records := module.list_records(source)))
