"""The state, sizes and integrity of a run or an exported model, and pruning of unused files."""

import os
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.jupyter import JupyterMixin
from rich.table import Table
from rich.text import Text

from dfisher.errors import CorruptArtifactError, DfisherError, StorageError
from dfisher.report.escaping import Escaped
from dfisher.storage.filesystems import StorageOptions, normalise_url
from dfisher.storage.inventory import (
    compute_artifact_stamps,
    find_corrupt_artifacts,
    get_key_directory,
    read_inventory,
)
from dfisher.storage.ownership import find_own_files, read_stage_records
from dfisher.storage.publishing import MISMATCH, RESULTS, RUN_MODEL, OutputFiles
from dfisher.storage.records import ACTIVE_STAGE, MODEL, RUN, read_record, read_run
from dfisher.storage.store import FileInfo, Store
from dfisher.storage.zarr_metadata import RECORD

_MAX_FAULTS = 20
_MANIFEST_NAME = re.compile(r"manifests/(sample-|index-)?[0-9a-f]{16}\.parquet")


class StageSummary(NamedTuple):
    """The finished work under one label."""

    label: str
    seconds: float
    size: int


@dataclass(frozen=True)
class Inspection(JupyterMixin):
    """A directory's contents. Printed with rich, or shown in Jupyter, it is a few tables."""

    url: str
    state: str
    """``"complete"``, ``"unfinished"``, or ``"model"`` for an exported model."""
    version: str
    """Of the dfisher that wrote it."""
    active_stage: str | None
    """The stage that an unfinished run began last."""
    settings: Mapping[str, Any]
    corpora: Mapping[str, Mapping[str, Any]]
    """By name: ``source``, ``images``, ``classes``, ``skipped``. A model has only ``classes``."""
    stages: list[StageSummary]
    size: int
    unused: int
    """The bytes that :func:`prune` would free."""
    faults: Mapping[str, str]
    """The fault of each missing or corrupt artifact or file."""
    verified: int | None
    """How many artifacts were read in full, if any were."""

    def __rich__(self) -> RenderableType:
        parts: list[RenderableType] = [Text(self.url, "bold"), Text(self._describe_state())]
        if self.corpora:
            columns = ["images", "classes", "skipped", "source"]
            columns = [key for key in columns if any(key in c for c in self.corpora.values())]
            rows = [[name, *(c[key] for key in columns)] for name, c in self.corpora.items()]
            parts += ["", _build_table(["corpus", *columns], rows)]
        if self.stages:
            rows = [[s.label, f"{s.seconds:,.1f} s", decimal(s.size)] for s in self.stages]
            parts += ["", _build_table(["stage", "time", "stored"], rows)]
        unused = f", of which `dfisher prune` would free {decimal(self.unused)}"
        parts += ["", f"It takes {decimal(self.size)}{unused if self.unused else ''}."]
        parts += [Text(f"{k}: {v}", "red") for k, v in list(self.faults.items())[:_MAX_FAULTS]]
        if self.verified is not None and not self.faults:
            parts.append(f"All {self.verified:,} artifacts match their checksums.")
        return Escaped(Group(*parts))

    def _describe_state(self) -> str:
        if self.state == "unfinished":
            where = f" Its latest stage is: {self.active_stage}." if self.active_stage else ""
            has_outputs = bool(self.corpora) and MISMATCH not in self.faults.values()
            earlier = " Its model and results are those of an earlier command." * has_outputs
            return f"An unfinished run.{where}{earlier} The same command resumes it."
        kind = "An exported model" if self.state == "model" else "A complete run"
        channels = ", ".join(self.settings["channels"])
        preset = self.settings["preset"]
        return f"{kind}: preset {preset}, channels {channels}, made by dfisher {self.version}."


def inspect(
    url: str | os.PathLike[str], storage_options: StorageOptions = None, *, verify: bool = False
) -> Inspection:
    """Describe a run or a model, and name its missing artifacts.

    With ``verify``, every checksum is verified. A run's corrupt artifacts are then marked as
    incomplete, so that its command recomputes them.
    """
    store = Store(normalise_url(url), storage_options)
    run, model = read_record(store, RUN), read_record(store, MODEL)
    record = run or model or read_run(store)
    files = store.list_files()
    stage_records = read_stage_records(store, files)
    own_files = find_own_files(store, files, stage_records)
    expected = read_inventory(store) if run else _list_model_artifacts(record)
    present = {
        artifact
        for artifact in compute_artifact_stamps(files)
        if artifact in expected or f"{artifact}/{RECORD}" in own_files
    }
    faults = {name: "it is missing or incomplete" for name in expected if name not in present}
    if verify:
        corrupt = find_corrupt_artifacts(store, present) | _find_corrupt_files(store, files)
        faults |= corrupt
        with suppress(StorageError):  # A read-only run can still be verified.
            for name in corrupt if run else ():
                store.invalidate(name)
    mismatches = OutputFiles.load(store).find_mismatches(None if verify else [RUN_MODEL, RESULTS])
    faults = dict.fromkeys(mismatches, MISMATCH) | faults

    active_stage = (store.read_file(ACTIVE_STAGE) or b"").decode(errors="replace") or None
    complete = run and run["complete"] and not active_stage
    state = "complete" if complete else "unfinished" if run else "model"
    sources = {k: {"classes": len(v["classes"])} for k, v in record.get("sources", {}).items()}
    unused = _list_unused(store, record, own_files) if complete else []
    return Inspection(
        url=store.url,
        state=state,
        version=record["dfisher"],
        active_stage=active_stage,
        settings=record.get("settings", {}),
        corpora=record.get("corpora", sources),
        stages=_summarise_stages(stage_records, files, record["folders"] if complete else None),
        size=sum(file.size for file in files.values()),
        unused=sum(files[name].size for name in unused),
        faults=faults,
        verified=len(present) if verify else None,
    )


def prune(url: str | os.PathLike[str], storage_options: StorageOptions = None) -> int:
    """Delete the work that a complete run's results do not depend on. Return the bytes freed."""
    store = Store(normalise_url(url), storage_options)
    record = read_run(store)
    if not record["complete"] or store.read_file(ACTIVE_STAGE):
        raise DfisherError(f"The run {store.url} is unfinished. Finish it before pruning it.")
    files = store.list_files()
    own_files = find_own_files(store, files, read_stage_records(store, files))
    unused = _list_unused(store, record, own_files)
    store.remove_files(unused)
    return sum(files[name].size for name in unused)


def _list_unused(store: Store, run: Mapping[str, Any], own_files: Mapping[str, str]) -> list[str]:
    used = set(run["folders"])
    with suppress(CorruptArtifactError):
        model = read_record(store, RUN_MODEL) or {}
        used |= set(map(get_key_directory, _list_model_artifacts(model)))
    return [name for name, directory in own_files.items() if directory not in used]


def _list_model_artifacts(model: Mapping[str, Any]) -> list[str]:
    sources = model.get("sources", {}).values()
    artifacts = [p for source in sources for each in source["classifiers"] for p in each["pieces"]]
    return [*filter(None, model.get("vocabularies", {}).values()), *artifacts]


def _find_corrupt_files(store: Store, files: Mapping[str, FileInfo]) -> dict[str, str]:
    faults = {}
    for name in files:
        if _MANIFEST_NAME.fullmatch(name) and store.read_table(name) is None:
            faults[name] = "it fails its checksum"
    try:
        read_record(store, RUN_MODEL)
    except CorruptArtifactError as error:
        faults[RUN_MODEL] = error.fault
    return faults


def _summarise_stages(
    records: Mapping[str, Mapping[str, Any]],
    files: Mapping[str, FileInfo],
    directories: list[str] | None,
) -> list[StageSummary]:
    """List the stages that wrote ``directories``, or all recorded ones, in execution order."""
    sizes: Counter[str | None] = Counter()
    for name, file in files.items():
        sizes[get_key_directory(name)] += file.size
    stages: dict[str, StageSummary] = {}
    for name in sorted(records, key=lambda name: files[name].modified):
        label, key, seconds = itemgetter("stage", "folder", "seconds")(records[name])
        if directories is None or key in directories:
            total = stages.get(label, StageSummary(label, 0, 0))
            stages[label] = StageSummary(label, total.seconds + seconds, total.size + sizes[key])
    return list(stages.values())


def _build_table(headings: list[str], rows: list[list[Any]]) -> Table:
    table = Table(box=None, pad_edge=False)
    for index, heading in enumerate(headings):
        is_text = index == 0 or heading == "source"
        table.add_column(heading, justify="left" if is_text else "right", overflow="fold")
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else cell) for cell in row))
    return table
