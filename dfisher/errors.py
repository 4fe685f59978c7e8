"""User-facing errors. The command line prints these without a traceback."""

import hashlib
import logging
import re

_URL_IN_TEXT = re.compile(r"""\w+://[^\s'"?]*\?\S*[^\s'".,;:)]""")
# Outside the web, a '?' with no '=' after it is a wildcard.
_URL_WITH_QUERY = re.compile(
    r"(?s)(https?://[^?#]*|\w+://[^?]*(?=\?.*=))\?(?!redacted-)([^#]+)(.*)"
)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def redact_url(url: str) -> str:
    """Replace a URL's query, which may be a secret, by a digest that keeps URLs distinct."""
    if not (match := _URL_WITH_QUERY.fullmatch(url)):
        return url
    digest = hashlib.sha256(f"{match[1]}?{match[2]}".encode(errors="replace")).hexdigest()
    return f"{match[1]}?redacted-{digest[:16]}{match[3]}"


def redact_text(text: str) -> str:
    """Apply ``redact_url`` to every URL in a message."""
    return _URL_IN_TEXT.sub(lambda match: redact_url(match[0]), text)


def escape_controls(text: str) -> str:
    """Write control characters, except tabs and newlines, as ``\\xNN``: a terminal obeys them."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


class EscapingHandler(logging.Handler):
    """Escapes each record for the handlers after it. A filter would miss the child loggers."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg, record.args = escape_controls(record.getMessage()), ()
        # logging uses its last resort only if it finds no handler, and it has found this one.
        is_alone = logging.getLogger("dfisher").handlers == [self] and not logging.root.handlers
        if is_alone and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)


logging.getLogger("dfisher").addHandler(EscapingHandler())


class DfisherError(Exception):
    """An error that the user can correct. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return escape_controls(redact_text(super().__str__()))


class BadImageError(DfisherError):
    """One image cannot be used. The message is the reason listed in ``skipped.csv``."""


class MissingLabelsError(DfisherError):
    """A source has images, but no labels at all."""


class StorageError(DfisherError):
    """Storage stayed unreachable, or is full. This stops a run and never marks an image skipped."""


class WorkerCrashError(DfisherError):
    """Dask abandoned a task after several workers crashed while running it."""


class CorruptArtifactError(DfisherError):
    """A stored artifact is missing or fails its checksum. A run recomputes it."""

    def __init__(self, url: str, fault: str) -> None:
        super().__init__(url, fault)
        self.url, self.fault = url, fault

    def __str__(self) -> str:
        remedy = "Repeat the run's command to recompute it."
        return escape_controls(f"{self.url} is corrupt: {self.fault}. {remedy}")
