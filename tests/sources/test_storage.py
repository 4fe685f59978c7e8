import csv
import errno
import hashlib
import io
import shutil
import tarfile
import zipfile

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from servers import serve_directory

from dfisher.errors import BadImageError, DfisherError, StorageError
from dfisher.sources import download as downloads
from dfisher.sources.fetch import read_files
from dfisher.sources.listing import list_source
from dfisher.storage.csv_files import serialise_csv, write_csv
from dfisher.storage.filesystems import get_filesystem, retry_storage_errors


def build_failing_operation(*errors):
    """An operation that raises each of ``errors`` in turn, and then succeeds."""
    remaining = list(errors)

    @retry_storage_errors
    def operation():
        if remaining:
            raise remaining.pop(0)
        return "done"

    return operation


def test_short_outage_is_retried():
    assert (
        build_failing_operation(ConnectionResetError(), OSError(errno.EIO, "I/O error"))() == "done"
    )


def test_a_long_outage_stops_the_run(short_timeout):
    with pytest.raises(StorageError, match=r"unreachable for 0\.05 s"):
        build_failing_operation(*[TimeoutError()] * 5)()


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (FileNotFoundError("gone"), FileNotFoundError, "gone"),
        (KeyError("a bug"), KeyError, "a bug"),
        (OSError(errno.ENOSPC, "No space"), StorageError, "is full"),
        (PermissionError("Access Denied"), StorageError, "refused access"),
    ],
)
def test_permanent_errors_are_not_retried(error, raised, message):
    with pytest.raises(raised, match=message):
        build_failing_operation(error)()


def test_storage_options_are_scoped_by_protocol(tmp_path):
    options = {"shared": 1, "memory": {"own": 2}, "s3": {"secret": "x"}}
    given = get_filesystem("memory://bucket", options)[0].storage_options
    assert given == {"shared": 1, "own": 2, "use_listings_cache": False}
    assert "shared" not in get_filesystem(tmp_path, options)[0].storage_options
    with pytest.raises(DfisherError, match="Cannot open"):
        get_filesystem("nosuch://bucket")


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "cat").mkdir()
    for n in range(40):
        (tmp_path / f"cat/{n:02}.jpg").write_text(str(n))
    (tmp_path / "m.csv").write_text("path\n" + "".join(f"cat/{n:02}.jpg\n" for n in range(40)))
    return tmp_path


def test_a_deleted_file_is_a_bad_image_but_a_lost_mount_is_not(photos, short_timeout):
    images = list_source(photos).images
    (photos / "cat/00.jpg").unlink()
    first, second, *_ = read_files(images)
    assert (type(first), second) == (BadImageError, b"1")
    shutil.rmtree(photos / "cat")
    with pytest.raises(StorageError, match="vanished"):
        list(read_files(images))


def test_remote_files_keep_their_order_across_transient_errors(photos):
    with serve_directory(photos) as server:
        images = list_source(f"{server.url}/m.csv", labelled=False).images
        (photos / "cat/39.jpg").unlink()
        server.faults += [503, 500, 429]
        *found, missing = read_files(images)
    assert found == [b"%d" % n for n in range(39)]
    assert isinstance(missing, BadImageError)


def test_an_unreachable_server_is_never_a_bad_image(photos, short_timeout):
    with serve_directory(photos) as server:
        images = list_source(f"{server.url}/m.csv", labelled=False).images
    with pytest.raises(StorageError, match="unreachable"):
        list(read_files(images.slice(0, 1)))
    with pytest.raises(StorageError, match="unreachable"):
        list_source(f"{server.url}/m.csv")


def write_and_read(table):
    write_csv("memory://tables/out.csv", table)
    fs, path = get_filesystem("memory://tables/out.csv")
    return list(csv.reader(io.StringIO(fs.cat_file(path).decode(), newline="")))


def test_only_formulas_are_escaped():
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", "=a,b"]
    harmless = ["-1.5", "+7", "-", "a=b", "<script>", 'say "é"', "two\nlines"]
    cells = formulas + harmless
    table = pa.table({"=name": cells, "-1": [-0.25] * len(cells)})
    expected = [f"'{cell}" for cell in formulas] + harmless
    rows = write_and_read([table.slice(0, 3), table.slice(3)])
    assert rows == [["'=name", "-1"], *([cell, "-0.25"] for cell in expected)]


@given(st.lists(st.text('ab,;"\n\r é'), min_size=1))
def test_other_text_survives_a_round_trip(cells):
    table = pa.Table.from_arrays([pa.array(cells)] * 2, ["image", cells[0]])
    assert write_and_read(table) == [["image", cells[0]], *([cell, cell] for cell in cells)]


def test_a_failure_while_scoring_leaves_the_old_file(tmp_path):
    def parts():
        yield pa.table({"a": [1]})
        raise KeyboardInterrupt

    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(KeyboardInterrupt):
        write_csv(tmp_path / "out.csv", parts())
    assert (tmp_path / "out.csv").read_text() == "old"
    with pytest.raises(DfisherError, match="Cannot write"):
        write_csv(tmp_path, pa.table({"a": [1]}))


@pytest.fixture
def site(photos, monkeypatch):
    """A web site with a benchmark in two archives: a tar, and a zip file round a tar."""
    for name, mode, number in (("one.tar", "w", 1), ("two.tar.gz", "w:gz", 2)):
        with tarfile.open(photos / name, mode) as tar:
            tar.add(photos / f"cat/0{number}.jpg", f"Pets/cat/{number}.jpg")
    with zipfile.ZipFile(photos / "two.zip", "w") as archive:
        archive.write(photos / "two.tar.gz", "in/two.tar.gz")

    with serve_directory(photos) as server:
        archives = tuple(
            downloads.Archive(
                f"{server.url}/{name}",
                "md5:" + hashlib.md5((photos / name).read_bytes()).hexdigest(),
                inner,
            )
            for name, inner in (("one.tar", None), ("two.zip", "in/two.tar.gz"))
        )
        monkeypatch.setitem(downloads.BENCHMARKS, "pets", downloads.Benchmark(archives, "Pets"))
        yield server


def test_a_benchmark_is_fetched_once_and_can_be_listed(site, tmp_path):
    root = downloads.download("pets", tmp_path / "out")
    assert downloads.download("pets", tmp_path / "out") == root == tmp_path / "out/Pets"
    assert list(read_files(list_source(root).images)) == [b"1", b"2"]
    assert site.requests == ["/one.tar", "/two.zip"]


def test_a_failed_download_names_the_cause_and_resumes(site, tmp_path):
    good = (tmp_path / "two.zip").read_bytes()
    (tmp_path / "two.zip").write_bytes(good[:-1])
    with pytest.raises(DfisherError, match="checksum"):
        downloads.download("pets", tmp_path / "out")
    (tmp_path / "two.zip").unlink()
    with pytest.raises(DfisherError, match="Cannot download"):
        downloads.download("pets", tmp_path / "out")
    (tmp_path / "two.zip").write_bytes(good)
    assert len(list_source(downloads.download("pets", tmp_path / "out")).images) == 2
    assert site.requests.count("/one.tar") == 1


def test_empty_chunks_add_no_bytes_to_a_csv_file():
    table = pa.table({"image": ["a.jpg"], "score": [1.5]})
    assert (
        serialise_csv(pa.concat_tables([table[:0], table, table[:0]]))
        == b"image,score\na.jpg,1.5\n"
    )
