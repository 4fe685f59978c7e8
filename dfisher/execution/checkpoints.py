"""The names and timing of a long fit's checkpoints."""

import time
from dataclasses import dataclass, field

lazy import dask.config

from dfisher.storage.store import Store


def get_checkpoint_interval() -> float:
    """Return the seconds between checkpoints. Dask's configuration can change it."""
    return float(dask.config.get("dfisher.checkpoint-seconds", 60))


@dataclass
class Checkpoints:
    """The checkpoints of the artifact ``target``, each under its own name."""

    store: Store
    target: str
    seconds: float = field(default_factory=get_checkpoint_interval)
    _written_at: float = field(default_factory=time.monotonic)

    def find_latest(self) -> str | None:
        return max(self.store.list_complete(self._directory), default=None)

    def get_name_if_due(self, step: int) -> str | None:
        """Return the artifact to write now, if one is due. ``step`` must increase."""
        if time.monotonic() - self._written_at < self.seconds:
            return None
        self._written_at = time.monotonic()
        return f"{self._directory}/{step:06}"

    def remove_older(self, name: str) -> None:
        """Delete the checkpoints that precede the complete checkpoint ``name``."""
        for older in self.store.list_complete(self._directory):
            if older < name:
                self.store.remove(older)

    def clear(self) -> None:
        self.store.remove(self._directory)

    @property
    def _directory(self) -> str:
        return f"checkpoints/{self.target}"
