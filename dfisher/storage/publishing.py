"""A run's output files: the model's record, the results, the report and the CSV files.

They are the only files that a later command overwrites, and no storage replaces several files
atomically. So ``run.json`` holds their checksums and is written first: a file that an interrupted
or concurrent command left behind does not match it, and readers refuse that file.
"""

import random
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import xxhash

from dfisher.errors import CorruptArtifactError, DfisherError
from dfisher.storage.records import ACTIVE_STAGE, MODEL, RUN, read_record, serialise_record
from dfisher.storage.store import Store

RUN_MODEL = f"model/{MODEL}"
RESULTS = "results.json"
MISMATCH = "it was edited, or is from another command than the run's other outputs"

_MAX_ATTEMPTS = 5


@dataclass(frozen=True)
class OutputFiles:
    """The output files of one command, whatever the run's directory holds later."""

    store: Store
    checksums: Mapping[str, str] | None
    """By name. None if the run records none: it is unfinished, or 0.1.0 wrote it."""
    contents: Mapping[str, bytes] = field(default_factory=dict, repr=False, compare=False)
    """The files that are in memory."""

    @classmethod
    def load(cls, store: Store) -> Self:
        """Open the files that ``run.json`` lists now."""
        with suppress(CorruptArtifactError):
            return cls(store, (read_record(store, RUN) or {}).get("outputs"))
        return cls(store, None)

    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None if it is missing. Refuse another command's file."""
        if name in self.contents or (self.checksums and name not in self.checksums):
            return self.contents.get(name)
        content = self.store.read_file(name)
        if content is not None and not self.has_checksum(name, content):
            raise DfisherError(
                f"{self.store.url}/{name} cannot be used: {MISMATCH}. "
                "Run the run's command again, which rewrites them all."
            )
        return content

    def has_checksum(self, name: str, content: bytes) -> bool:
        return not self.checksums or self.checksums.get(name) == xxhash.xxh3_64_hexdigest(content)

    def find_mismatches(self, names: Iterable[str] | None = None) -> list[str]:
        """List the stored files, of ``names`` or of all, that differ from their checksums."""
        return [
            name
            for name in ((self.checksums or ()) if names is None else names)
            if (content := self.store.read_file(name)) is not None
            and not self.has_checksum(name, content)
        ]


def publish_outputs(
    store: Store, files: Mapping[str, bytes], run_record: Mapping[str, Any]
) -> OutputFiles:
    """Write ``run.json`` and ``files``, unless they are unchanged, and mark the run complete."""
    checksums = {name: xxhash.xxh3_64_hexdigest(content) for name, content in files.items()}
    contents = {RUN: serialise_record({**run_record, "outputs": checksums}), **files}
    for attempt in range(_MAX_ATTEMPTS):
        if changed := [name for name in contents if store.read_file(name) != contents[name]]:
            store.write_file(ACTIVE_STAGE, b"Writing the results")
            _remove_obsolete_files(store, files)
        for name in changed:
            store.write_file(name, contents[name])
        # Of two concurrent jobs, the one that writes last sees any mixture here, and repairs it.
        if not (changed and OutputFiles.load(store).find_mismatches()):
            store.remove_files([ACTIVE_STAGE])
            return OutputFiles(store, checksums, files)
        time.sleep(random.uniform(0, 0.1 * 2**attempt))
    raise DfisherError(
        f"Another job keeps overwriting the results in {store.url}. Run this command again when "
        "that job has finished."
    )


def _remove_obsolete_files(store: Store, files: Mapping[str, bytes]) -> None:
    """Delete the previous command's files that this one does not write, unless they were edited."""
    previous = OutputFiles.load(store)
    obsolete = (previous.checksums or {}).keys() - files.keys()
    store.remove_files(obsolete.difference(previous.find_mismatches(obsolete)))
