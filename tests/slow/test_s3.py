"""Sources and runs on an S3 server, which the tests start on loopback."""

import logging
import re
import tarfile
from collections import Counter

import dask.config
import numpy as np
import pixel_vectors
import pytest
import tiny
from runs import open_run
from servers import find_free_port, wait_until
from stripes import get_modification_times

import dfisher
from dfisher.errors import StorageError
from dfisher.sources import archive_index, fetch
from dfisher.sources.fetch import read_files
from dfisher.sources.listing import list_source
from dfisher.storage.filesystems import TIMEOUT_KEY, get_filesystem
from dfisher.storage.store import Store

pytestmark = pytest.mark.slow

SECRET = "dummy-secret-7f3a91"


class S3Server:
    """A moto server. Its objects are held in this process, so they persist across restarts."""

    def __init__(self):
        self.port = find_free_port()
        endpoint = f"http://127.0.0.1:{self.port}"
        self.options = {"key": "dummy", "secret": SECRET, "endpoint_url": endpoint}
        # Disable botocore's retries, so that an outage exercises dfisher's.
        self.options["config_kwargs"] = {"retries": {"total_max_attempts": 1}}

    def start(self):
        moto = pytest.importorskip("moto.server")
        self._server = moto.ThreadedMotoServer("127.0.0.1", self.port, verbose=False)
        self._server.start()

    def stop(self):
        self._server.stop()


@pytest.fixture(scope="module")
def s3(corpus):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = S3Server()
    server.start()
    server.fs, _ = get_filesystem("s3://bucket", server.options)
    server.fs.mkdir("bucket")
    server.fs.put(f"{corpus}/", "bucket/corpus", recursive=True)
    yield server
    server.stop()


def test_s3_run_survives_an_outage_and_never_records_the_secret(
    s3, cluster, processes, expected_outcome, tmp_path
):
    corpus, output_url = "s3://bucket/corpus", "s3://bucket/run"
    storage = [f"--storage={key}={s3.options[key]}" for key in ("key", "secret", "endpoint_url")]
    storage.append("--storage=config_kwargs.retries.total_max_attempts=1")
    client = processes.start_dfisher(
        *tiny.build_command(corpus, output_url), *storage, "--scheduler", cluster.file
    )
    wait_until(lambda: "Encoding" in client.read_log() or client.poll() is not None, 300)
    s3.stop()
    logs = [client.read_log, *cluster.log_readers]
    try:
        wait_until(lambda: any("Storage outage" in log() for log in logs))
    finally:
        s3.start()
    assert client.wait(600) == 0, client.read_log()
    tiny.assert_same_outcome(
        tiny.read_outcome(corpus, output_url, storage_options=s3.options), expected_outcome
    )

    store = Store(output_url, s3.options)
    assert store.read_file("skipped.csv").count(b"s3://") == 1
    texts = [name for name in store.list_sizes() if not name.endswith("/c/0")]
    assert not [name for name in texts if SECRET.encode() in store.read_file(name)]

    scores = tmp_path / "scores.csv"
    predict = processes.start_dfisher(
        "predict", output_url, f"{corpus}/test/boat", "--out", scores, *storage
    )
    assert predict.wait(120) == 0, predict.read_log()
    assert len(scores.read_text().splitlines()) == 21
    assert not any(SECRET in log() for log in [*logs, predict.read_log])


def test_long_outage_or_deleted_bucket_raises_storage_error(s3):
    s3.fs.mkdir("temporary")
    s3.fs.pipe_file("temporary/cat/a.jpg", b"tom")
    images = list_source("s3://temporary", s3.options).images
    assert list(read_files(images, s3.options)) == [b"tom"]
    with dask.config.set({TIMEOUT_KEY: 0.1}):
        s3.stop()
        try:
            with pytest.raises(StorageError, match="unreachable"):
                list(read_files(images, s3.options))
        finally:
            s3.start()
        s3.fs.rm("temporary", recursive=True)
        with pytest.raises(StorageError, match="vanished"):
            list(read_files(images, s3.options))


def test_artifact_takes_two_requests_to_write_and_one_to_read(s3, caplog):
    def count_requests(operation, *arguments):
        caplog.clear()
        with caplog.at_level(logging.INFO, "werkzeug"):
            operation(*arguments)
        return Counter(re.findall(r"([A-Z]+) /\S* HTTP", caplog.text))

    store, arrays = Store("s3://bucket/counted", s3.options), {"a": np.ones(3), "b": np.eye(2)}
    assert count_requests(store.list_complete, "vectors") == {"GET": 1}
    assert count_requests(store.write, "vectors/0", arrays) == {"PUT": 2}
    assert count_requests(store.read, "vectors/0") == {"GET": 1}
    store.write("vectors-other/0", arrays)
    assert sorted(store.list_sizes("vectors")) == ["0/c/0", "0/zarr.json"]
    np.testing.assert_equal(store.read("vectors/0", ["b"]), {"b": arrays["b"]})
    images = list_source("s3://bucket/corpus/test", s3.options).images[:3]
    assert count_requests(list, read_files(images, s3.options)) == {"GET": 3}
    store.remove("")
    assert store.list_sizes() == {}


def test_remote_tar_shards_are_indexed_on_the_workers(s3, corpus, cluster, tmp_path, monkeypatch):
    for directory in (corpus / "test").iterdir():
        with tarfile.open(shard := tmp_path / f"{directory.name}.tar", "w") as tar:
            tar.add(directory, ".")
        s3.fs.put_file(shard, f"bucket/shards/{shard.name}")
    expected = list_source("s3://bucket/shards", s3.options).images["image"].to_pylist()
    monkeypatch.delattr(archive_index, "open_file")  # in the client only
    options = {"storage_options": s3.options, "client": cluster, "progress": False}
    with dfisher.Run(tmp_path / "run", train={"a": "s3://bucket/shards"}, **options) as run:
        actual = run.list_images()["a"].manifest.table["image"].to_pylist()
    assert (sorted(actual), len(actual)) == (expected, 100)
    dfisher.run(tmp_path / "local", **tiny.build_run_arguments(corpus), client=cluster)
    model = dfisher.Model.load(tmp_path / "local", s3.options)
    assert list(model.predict("s3://bucket/shards", client=cluster).index) == expected


def test_missing_output_bucket_is_rejected(s3, corpus):
    with pytest.raises(StorageError, match="bucket must exist"):
        dfisher.run(
            "s3://absent/run", **tiny.build_run_arguments(corpus), storage_options=s3.options
        )


def test_uploaded_source_is_hashed_and_a_copy_within_s3_is_not_read(s3, tmp_path, monkeypatch):
    labels, vectors = pixel_vectors.draw_vectors(per_class=5, separation=60, seed=0)
    local = pixel_vectors.write_source(tmp_path / "images", labels, vectors)
    s3.fs.put(f"{local}/", "bucket/uploaded", recursive=True)
    s3.fs.copy("bucket/uploaded/", "bucket/copied", recursive=True)
    reads, read_once = [], fetch._read_once
    monkeypatch.setattr(fetch, "_read_once", lambda *a: reads.append(a) or read_once(*a))
    settings, states = pixel_vectors.build_settings("signal"), []
    for source in local, "s3://bucket/uploaded", "s3://bucket/copied":
        run = open_run(tmp_path / "run", settings, train={"a": source}, storage_options=s3.options)
        run.encode()
        states.append((len(reads), get_modification_times(tmp_path / "run", "vectors")))
    assert states == [(count, states[0][1]) for count in (0, 10, 10)]
