"""Lists of URLs, on servers that the tests start on loopback."""

import ntpath
import os
import socket
from contextlib import contextmanager
from types import SimpleNamespace

import pandas as pd
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from layouts import build_tar, read_contents, write_files
from servers import serve_directory

from dfisher.errors import BadImageError, DfisherError, StorageError, redact_text, redact_url
from dfisher.sources import fetch
from dfisher.sources.fetch import read_files
from dfisher.sources.listing import list_source
from dfisher.storage import filesystems
from dfisher.storage.filesystems import get_filesystem, retry_storage_errors

pytestmark = pytest.mark.usefixtures("short_timeout")


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(fetch, "_MINOR_HOST_TIMEOUT", 0)
    write_files(tmp_path, {f"{n}.jpg": str(n) for n in range(20)})
    with serve_directory(tmp_path) as server:
        server.urls = [f"{server.url}/{n}.jpg" for n in range(20)]
        yield server


@contextmanager
def reserve_dead_host():
    """A loopback port that is bound, so that nothing else answers on it, but never listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def read_urls(urls, only=None):
    """Map each image's name to its content. `only` reads one row, as a retried task would."""
    images = list_source(pd.DataFrame({"url": urls}), labelled=False).images
    if only:
        images = images.slice(images["image"].to_pylist().index(only), 1)
    return dict(zip(images["image"].to_pylist(), read_files(images), strict=True))


@pytest.mark.parametrize("status", [401, 403, 406, 500, 302])
def test_one_failing_url_is_skipped(server, status):
    server.statuses["/3.jpg"] = status  # 302 redirects to itself
    contents = read_urls(server.urls)
    error = contents.pop(server.urls[3])
    assert isinstance(error, BadImageError)
    assert ("TooManyRedirects" if status == 302 else str(status)) in str(error)
    assert sorted(map(int, contents.values())) == [n for n in range(20) if n != 3]
    assert isinstance(read_urls(server.urls, server.urls[3])[server.urls[3]], BadImageError)


@pytest.mark.parametrize(
    ("status", "message"), [(401, "credentials"), (503, "unreachable"), (406, "406")]
)
def test_a_failure_of_every_url_stops_the_run(server, status, message):
    server.statuses |= {f"/{n}.jpg": status for n in range(20)}
    with pytest.raises(StorageError, match=message):
        read_urls(server.urls)


def test_a_dead_host_is_skipped_unless_it_holds_much_of_the_list(server):
    with reserve_dead_host() as host:
        dead = [f"{host}/{n}.jpg" for n in range(20)]
        contents = read_urls(server.urls + dead[:3])
        assert [url for url in contents if isinstance(contents[url], BadImageError)] == dead[:3]
        with pytest.raises(StorageError, match="unreachable"):
            read_urls(server.urls + dead)


def test_no_host_is_skipped_while_the_others_fail_too(server):
    server.statuses |= {f"/{n}.jpg": 503 for n in range(20)}
    with reserve_dead_host() as host, pytest.raises(StorageError, match="none was skipped"):
        read_urls([*server.urls, f"{host}/0.jpg"], only=f"{host}/0.jpg")


def test_an_archived_object_is_skipped_but_rejected_credentials_stop(tmp_path, monkeypatch):
    root = f"memory://{tmp_path.name}"
    write_files(root, {f"cat/{n}.jpg": str(n) for n in range(3)})
    images, failures = list_source(root).images, {"1.jpg": "InvalidObjectState"}
    s3fs_errors, cat_file = pytest.importorskip("s3fs.errors"), MemoryFileSystem.cat_file

    client_error = pytest.importorskip("botocore.exceptions").ClientError

    def fail_as_s3(fs, path):
        if code := failures.get(path[-5:]):
            response = {"Error": {"Code": code, "Message": code}}
            raise s3fs_errors.translate_boto_error(client_error(response, "Get"))
        return cat_file(fs, path)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", fail_as_s3)
    assert [*map(str, read_files(images))] == [
        "b'0'",
        "cannot be fetched (InvalidObjectState)",
        "b'2'",
    ]
    failures |= {f"{n}.jpg": "InvalidAccessKeyId" for n in range(3)}
    with pytest.raises(StorageError, match="credentials"):
        list(read_files(images))


class GcsHttpError(Exception):
    """Like gcsfs's HttpError, which has `code` and no `status`."""

    def __init__(self, code):
        self.code = code


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (GcsHttpError(503), "unreachable"),
        (GcsHttpError(401), "refused access"),
        (OSError("Forbidden: b/bucket/o"), "refused access"),
    ],
)
def test_gcs_errors_are_classified(error, message):
    def fail():
        raise error

    with pytest.raises(StorageError, match=message):
        retry_storage_errors(fail)()


def test_queries_are_sent_but_never_shown(server, caplog):
    urls = [f"{server.url}/1.jpg?pwd=hunter2&n={n}" for n in range(2)]
    server.statuses["/2.jpg"] = 503
    contents = read_urls([*urls, f"{server.url}/2.jpg?jwt=hunter2 'hunter2'"])
    assert list(contents.values())[:2] == [b"1", b"1"]
    assert "/1.jpg?pwd=hunter2&n=1" in server.requests
    with pytest.raises(DfisherError) as missing:
        list_source(f"{server.url}/absent.csv?auth=hunter2")
    assert "hunter2" not in f"{contents} {caplog.text} {missing.value}"


def test_redaction_keeps_wildcards_paths_and_fragments():
    for url in "s3://b/a?.tar", "/data/a?b=c.jpg", "https://example.org/a.jpg":
        assert redact_url(url) == url
    redacted = redact_url("https://example.org/a.tar?secret#train")
    assert redacted.startswith("https://example.org/a.tar?redacted-")
    assert redacted.endswith("#train")
    assert redact_text("See https://example.org/a.tar?secret#train.") == f"See {redacted}."
    assert redact_url(redacted) == redacted


@pytest.mark.parametrize(
    ("url", "options", "suggestion"),
    [
        ("s3://b", {"endpont_url": "x"}, "endpoint_url"),
        ("https://b", {"https": {"header": {}}}, "headers"),
    ],
)
def test_a_misspelt_storage_option_is_named(url, options, suggestion):
    pytest.importorskip("s3fs")
    with pytest.raises(DfisherError, match=f"no storage option .* Did you mean '{suggestion}'"):
        get_filesystem(url, options)


@pytest.mark.parametrize("source", ["C:\\data\\photos", "C:\\data\\m.csv", "C:\\data\\a.tar"])
def test_windows_paths_are_listed(tmp_path, monkeypatch, source):
    """Emulates Windows: its path rules, with drive C as a directory of that name."""
    photos = {"cat/a.jpg": "tom", "dog/b.jpg": "rex"}
    rows = "path,label\nphotos\\cat\\a.jpg,cat\nC:\\data\\x\\..\\photos\\dog\\b.jpg,dog\n"
    write_files(tmp_path / "C:/data/photos", photos)
    write_files(tmp_path / "C:/data", {"m.csv": rows, "a.tar": build_tar(photos)})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(filesystems, "os", SimpleNamespace(path=ntpath, sep="\\", fspath=os.fspath))
    assert read_contents(source) == {b"tom": {"cat": 1}, b"rex": {"dog": 1}}
