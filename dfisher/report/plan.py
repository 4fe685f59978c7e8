"""A run's estimated cost, as ``--dry-run`` shows it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

from rich.filesize import decimal
from rich.table import Table
lazy from dask.system import CPU_COUNT
lazy from distributed import Client
lazy from distributed.system import MEMORY_LIMIT

from dfisher.errors import DfisherError
from dfisher.execution.upstream import get_memory_limit


class Resources(NamedTuple):
    """Where the tasks will run."""

    threads: int
    memory: float
    """The bytes that one worker may use."""

    @classmethod
    def from_cluster(cls, client: Client | None, workers: int | None) -> Self:
        """Describe a cluster as it is now, or else the local one that would be started."""
        if client and (threads := client.nthreads()):
            return cls(sum(threads.values()), min(client.run(get_memory_limit).values()))
        return cls(min(workers or CPU_COUNT, CPU_COUNT), MEMORY_LIMIT / (workers or CPU_COUNT))


@dataclass(frozen=True)
class Plan:
    """The work that is left, and what it will take. Sizes are in bytes."""

    images: Mapping[str, int]
    to_encode: Mapping[str, int]
    disk: Mapping[str, float]
    free_disk: float | None
    """None for remote storage."""
    memory: float
    """The least that a worker needs. One with more keeps vectors in memory between passes."""
    seconds: Mapping[str, float]
    """Wall time, by stage. Only a dry run estimates it."""
    resources: Resources

    def check(self) -> None:
        """Refuse a run that cannot fit."""
        smaller = "a smaller vocabulary.gaussians or fisher.pyramid"
        remedy = f"set fisher.codes=1bit, or {smaller}"
        if self.disk.get("descriptors", 0) > self.disk["vectors"]:
            remedy = "set images.store_descriptors=false"
        if self.free_disk is not None and sum(self.disk.values()) > self.free_disk:
            raise DfisherError(
                f"The run needs about {_format_size(sum(self.disk.values()))} more disk, and "
                f"{_format_size(self.free_disk)} is free. Give another --out, or {remedy}."
            )
        if self.memory > self.resources.memory:
            raise DfisherError(
                f"Each worker needs about {_format_size(self.memory)} of memory, and has "
                f"{_format_size(self.resources.memory)}. Use fewer --workers or larger ones, "
                f"or {remedy}."
            )

    def __rich__(self) -> Table:
        table = Table.grid(padding=(0, 3))
        table.add_column(style="bold")
        table.add_column()
        table.add_column(justify="right")

        def add_section(title: str, rows: Mapping[str, str]) -> None:
            for index, row in enumerate(rows.items()):
                table.add_row("" if index else title, *row)

        images = {
            name: f"{n:,} ({self.to_encode[name]:,} to encode)" for name, n in self.images.items()
        }
        disk = {**self.disk, "in all": sum(self.disk.values()), "free": self.free_disk}
        memory = {"needed by each worker": self.memory, "available to each": self.resources.memory}
        seconds = {
            **self.seconds,
            f"in all, on {self.resources.threads} cores": sum(self.seconds.values()),
        }
        add_section("Images", images)
        add_section(
            "Disk", {name: _format_size(size) for name, size in disk.items() if size is not None}
        )
        add_section("Memory", {name: _format_size(size) for name, size in memory.items()})
        add_section(
            "Estimated time", {name: _format_duration(each) for name, each in seconds.items()}
        )
        return table


def _format_size(size: float) -> str:
    return decimal(int(size))


def _format_duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
