"""Access to local and remote filesystems, with retries on transient errors."""

import difflib
import errno
import functools
import inspect
import logging
import os
import pkgutil
import re
from collections.abc import Callable, Mapping
from typing import Any

import fsspec
lazy import dask.config
lazy import tenacity

from dfisher.errors import DfisherError, StorageError, redact_text

StorageOptions = Mapping[str, Any] | None

TIMEOUT_KEY = "dfisher.storage-patience"
DEFAULT_TIMEOUT = 120.0
REMOTE_REQUESTS = 16
"""How many requests one task keeps in flight to a remote store."""

# These patterns are also given to Arrow, so they keep to the syntax that RE2 shares with re.
URL_PATTERN = r"^[A-Za-z][A-Za-z0-9+_]+://"
PASSWORD_PATTERN = r"(?i)^(https?://[^/?]*@|[a-z0-9+_]+://[^/:@]*:[^/@]*@)"

_DISK_FULL_CODES = {errno.ENOSPC, errno.EDQUOT, errno.EFBIG}
_PERMANENT_CODES = {errno.EROFS, errno.EINVAL, errno.ENAMETOOLONG, errno.ELOOP}
PATH_ERRORS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError)
_NETWORK_PACKAGES = {"aiobotocore", "aiohttp", "botocore"}
_OPTION_RECEIVERS = dict.fromkeys(("s3", "s3a"), "aiobotocore.session:AioSession")
_OPTION_RECEIVERS |= dict.fromkeys(("http", "https"), "aiohttp:ClientSession._request")
_CACHE_OPTIONS = {"use_listings_cache", "listings_expiry_time", "max_paths", "skip_instance_cache"}

_log = logging.getLogger(__name__)


def is_local(url: str) -> bool:
    """Whether ``url`` is a path on this machine's own filesystem."""
    return not re.match(URL_PATTERN, url) or url.startswith(("file://", "local://"))


def is_web(url: str) -> bool:
    """Whether ``url`` is on a web server, which serves files but cannot list them."""
    return url.startswith(("http://", "https://"))


def normalise_url(url: str | os.PathLike[str]) -> str:
    """Return ``url`` with forward slashes, and independent of the working directory."""
    url = os.fspath(url)
    if re.match(r"\w+(://[^?]*)?::\w+://", url):
        raise DfisherError("Chained URLs (with '::') are not supported. Name the files directly.")
    if re.match(PASSWORD_PATTERN, url):
        raise DfisherError(
            f"A {url.partition(':')[0]}:// URL holds credentials, which would be written into the "
            "run's records. Take them out of the URL and give them as storage options."
        )
    if is_local(url):
        path = os.path.abspath(os.path.expanduser(re.sub(URL_PATTERN, "", url)))
        return path.replace(os.sep, "/")
    protocol, _, path = url.partition("://")
    return url if is_web(url) else f"{protocol.lower()}://{path.rstrip('/')}"


def get_filesystem(
    url: str | os.PathLike[str], storage_options: StorageOptions = None
) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the filesystem that holds ``url``, and the path within it.

    ``storage_options`` go to remote filesystems only. Those under a protocol's name, as in
    ``{"s3": {...}}``, go to that protocol alone.
    """
    url = normalise_url(url)
    if is_local(url):
        return fsspec.filesystem("file", auto_mkdir=True), url
    protocol = url.partition("://")[0]
    all_options, protocols = storage_options or {}, fsspec.available_protocols()
    options = {key: value for key, value in all_options.items() if key not in protocols}
    options |= all_options.get(protocol, {})
    # Other processes write while we read, so a cached listing would be stale.
    defaults: dict[str, Any] = {"use_listings_cache": False}
    if is_web(url):
        defaults["retries"] = 0  # fsspec's retries would repeat ours, and log each URL's query.
    try:
        _check_option_names(protocol, tuple(options))
        if is_web(url):  # url_to_fs would take '::' in a query for a chained URL.
            return fsspec.filesystem(protocol, **defaults | options), url
        return fsspec.url_to_fs(url, **defaults | options)
    except ImportError as error:
        message = "pip install s3fs" if protocol in ("s3", "s3a") else error
        raise DfisherError(f"Reading {protocol}:// needs another package: {message}") from error
    except (TypeError, ValueError) as error:
        raise DfisherError(f"Cannot open {url}: {error}. Check the URL and its options.") from error


def retry_storage_errors[**P, T](
    operation: Callable[P, T], timeout: float | None = None
) -> Callable[P, T]:
    """Retry ``operation`` for ``timeout`` seconds of an outage, then raise ``StorageError``.

    Path errors such as ``FileNotFoundError`` propagate unchanged. Permanent errors, such as a
    full disk or rejected credentials, raise ``StorageError`` without a retry.
    """

    @functools.wraps(operation)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            try:  # Nearly every call succeeds, and skips the overhead of tenacity.
                return operation(*args, **kwargs)
            except Exception as error:
                if not is_outage(error):
                    raise
            return _build_retry_policy(timeout)(operation, *args, **kwargs)
        except Exception as error:
            if message := _describe_permanent_error(error):
                raise StorageError(message) from error
            if is_outage(error):
                raise StorageError(
                    f"Storage was unreachable for {_get_timeout():g} s ({format_error(error)}). "
                    "Once it is reachable, run the same command again to resume."
                ) from error
            raise

    return wrapper


def read_whole_file(fs: fsspec.AbstractFileSystem, path: str) -> bytes:
    """Read a file in one request. By default s3fs first requests its size, to read it in parts."""
    return fs.cat_file(path, max_concurrency=1) if "s3" in fs.protocol else fs.cat_file(path)


def list_remote_files(fs: fsspec.AbstractFileSystem, directory: str) -> dict[str, dict[str, Any]]:
    """Return the information of every file below ``directory``, by path."""
    parent, _, name = directory.rpartition("/")
    if "s3" in fs.protocol and parent:
        # Without a prefix, s3fs follows an empty listing with two requests for a file of that name.
        return fs.find(parent, prefix=f"{name}/", detail=True)
    return fs.find(directory, detail=True)


def read_bytes(url: str, storage_options: StorageOptions = None) -> bytes:
    """Return the content of a file that the user named."""
    fs, path = get_filesystem(url, storage_options)
    try:
        return retry_storage_errors(read_whole_file)(fs, path)
    except PATH_ERRORS as error:
        raise DfisherError(f"There is no file {url}. Check the path.") from error


def read_text(url: str, storage_options: StorageOptions = None) -> str:
    """Return the text of a UTF-8 file that the user named."""
    return decode_text(read_bytes(url, storage_options), url)


def decode_text(content: bytes, name: str) -> str:
    """Decode the UTF-8 file called ``name``."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DfisherError(f"Line {line} of {name} is not UTF-8 text. Save it as UTF-8.") from error


@functools.cache
def _check_option_names(protocol: str, names: tuple[str, ...]) -> None:
    """These filesystems forward unknown options, which then fail as if a file were missing."""
    if not names or protocol not in _OPTION_RECEIVERS:
        return
    bases = fsspec.get_filesystem_class(protocol).__mro__
    receivers = [pkgutil.resolve_name(_OPTION_RECEIVERS[protocol])]
    receivers += [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    known = {*inspect.signature(receiver).parameters for receiver in receivers} | _CACHE_OPTIONS
    if unknown := [name for name in names if name not in known]:
        similar = difflib.get_close_matches(unknown[0], known, 1)
        raise DfisherError(
            f"{protocol}:// has no storage option {unknown[0]!r}. "
            + (f"Did you mean {similar[0]!r}? " if similar else "")
            + f"An option for another protocol needs its prefix, as in gs.{unknown[0]}."
        )


def _build_retry_policy(timeout: float | None) -> tenacity.Retrying:
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(is_outage),
        wait=tenacity.wait_exponential(multiplier=0.1, max=5),
        stop=tenacity.stop_after_delay(_get_timeout() if timeout is None else timeout),
        before_sleep=_log_outage if timeout is None else None,
        reraise=True,
    )


def _get_timeout() -> float:
    return float(dask.config.get(TIMEOUT_KEY, DEFAULT_TIMEOUT))


def _describe_permanent_error(error: BaseException) -> str | None:
    """Return the message for an error that a retry cannot fix, or None for any other."""
    code, status = getattr(error, "errno", None), get_http_status(error)
    type_name = type(error).__name__
    if code in _DISK_FULL_CODES or status == 507:
        return (
            f"The storage is full ({format_error(error)}). "
            "Free some space, then run the same command again to resume."
        )
    # gcsfs reports a 403 as a plain OSError.
    is_denied = isinstance(error, PermissionError) or str(error).startswith("Forbidden: ")
    if is_denied or status in (401, 403) or "Credentials" in type_name:
        return (
            f"The storage refused access ({format_error(error)}). "
            "Check its permissions, and the credentials or storage options."
        )
    if code in _PERMANENT_CODES or type_name == "ParamValidationError":
        return f"The storage refused a request ({format_error(error)}). Check the path."
    if isinstance(error, FileNotFoundError) and error.__cause__:
        return _describe_permanent_error(error.__cause__)
    return None


def is_outage(error: BaseException) -> bool:
    """Whether a retry may succeed."""
    if _describe_permanent_error(error):
        return False
    if isinstance(error, PATH_ERRORS):
        # fsspec reports a web server that it cannot reach as a missing file.
        return error.__cause__ is not None and is_outage(error.__cause__)
    if (status := get_http_status(error)) is not None:
        return status >= 500 or status in (408, 429)
    packages = {base.__module__.partition(".")[0] for base in type(error).__mro__}
    return isinstance(error, OSError) or bool(packages & _NETWORK_PACKAGES)


def get_http_status(error: BaseException) -> int | None:
    """Return the HTTP status of an aiohttp, botocore or gcsfs error."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        return response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    status = error.status if hasattr(error, "status") else getattr(error, "code", None)
    return status if isinstance(status, int) else None


def _log_outage(state: tenacity.RetryCallState) -> None:
    # A single failed attempt is not logged.
    if state.attempt_number == 2 and state.outcome and (error := state.outcome.exception()):
        _log.warning("Storage outage (%s); retrying for %g s", format_error(error), _get_timeout())


def format_error(error: BaseException) -> str:
    """Describe an error without the query of any URL in it."""
    if (status := get_http_status(error)) == 0:  # aiohttp's TooManyRedirects has no message.
        return type(error).__name__
    return redact_text(str(error)) or f"{type(error).__name__} {status or ''}".strip()
