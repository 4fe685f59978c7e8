"""Artifacts in both layouts: groups on a file system, and concatenated on object storage."""

import numpy as np
import pytest
import zarr
from fsspec.implementations.memory import MemoryFileSystem

from dfisher.errors import CorruptArtifactError
from dfisher.storage.inventory import compute_artifact_stamps
from dfisher.storage.store import Store

NAME = "vectors/0123456789abcdef/chunk"
ARRAYS = {
    "codes": np.arange(12, dtype=np.uint8).reshape(3, 4).T,  # contains a newline
    "scales": np.linspace(0, 1, 5, dtype=np.float16),
    "swapped": np.arange(3, dtype=">i4"),
    "xy": np.array(True),
    "empty": np.ones((0, 2)),
    "blocks": np.array(7),
}


@pytest.fixture
def local(tmp_path):
    return Store(str(tmp_path))


@pytest.fixture
def remote(tmp_path):
    yield (store := Store(f"memory://{tmp_path.name}"))
    store.remove("")


@pytest.fixture(params=["local", "remote"])
def store(request):
    (store := request.getfixturevalue(request.param)).write(NAME, ARRAYS, skipped={"0": "é\n"})
    return store


def copy_files(source, target):
    for name in source.list_sizes():
        target.write_file(name, source.read_file(name))


def find_scales_file(store):
    return next(name for name in store.list_sizes() if name.endswith(("scales/c.0", "c/0")))


def assert_arrays_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name, array in actual.items():
        np.testing.assert_array_equal(array, expected[name], strict=True)
        assert array.flags.carray  # Any other kind would compile each kernel again.


def test_artifact_is_read_after_a_copy_to_either_storage(store, local, remote):
    for target in local / "copy", remote / "copy":
        copy_files(store / "vectors", target / "vectors")
        assert_arrays_equal(target.read(NAME), ARRAYS)
        assert_arrays_equal(target.read(NAME, ["blocks"]), {"blocks": ARRAYS["blocks"]})
        assert target.list_complete("vectors") == {NAME: {"skipped": {"0": "é\n"}}}
        assert list(compute_artifact_stamps(target.list_files())) == [NAME]
        target.verify(NAME)


@pytest.mark.parametrize("size", [None, 0, 5, -1], ids=["deleted", "empty", "short", "one byte"])
def test_artifact_with_a_record_but_an_incomplete_chunk_is_not_complete(store, size):
    store.write("vectors/intact", {"values": np.arange(10)})
    file = find_scales_file(store / NAME)
    if size is None:
        store.remove_files([f"{NAME}/{file}"])
    else:
        store.write_file(f"{NAME}/{file}", store.read_file(f"{NAME}/{file}")[:size])
    assert not store.is_complete(NAME)
    assert list(store.list_complete("vectors")) == ["vectors/intact"]
    with pytest.raises(CorruptArtifactError, match="truncated"):
        store.read(NAME)


def test_flipped_bit_in_a_concatenated_chunk_never_gives_wrong_values(remote):
    remote.write(NAME, ARRAYS)
    content = remote.read_file(f"{NAME}/c/0")
    for position in range(0, len(content), 3):
        corrupt = bytearray(content)
        corrupt[position] ^= 1
        remote.write_file(f"{NAME}/c/0", corrupt)
        try:
            assert_arrays_equal(remote.read(NAME), ARRAYS)
        except CorruptArtifactError:
            continue
        assert position > sum(array.nbytes for array in ARRAYS.values())


def test_record_is_written_last(store, monkeypatch):
    names = []
    monkeypatch.setattr(Store, "write_file", lambda _, name, content: names.append(name))
    store.write("other", ARRAYS)
    assert names.index("other/zarr.json") == len(names) - 1


def test_artifact_without_a_record_fails_verification(store):
    store.remove_files([f"{NAME}/zarr.json"])
    assert (store.is_complete(NAME), compute_artifact_stamps(store.list_files())) == (False, {})
    with pytest.raises(CorruptArtifactError, match="record"):
        store.verify(NAME)


def test_invalidated_artifact_cannot_be_read(store):
    store.invalidate(NAME)
    with pytest.raises(CorruptArtifactError, match="record"):
        store.read(NAME)


def test_rewritten_artifact_replaces_the_other_layout(store, local, remote):
    other, changed = remote if store == local else local, {"scales": np.ones(2)}
    copy_files(store, other)
    other.write(NAME, changed)
    store.remove("")
    copy_files(other, store)
    for each in store, other:
        assert_arrays_equal(each.read(NAME), changed)


def test_group_is_read_from_a_bucket_that_refuses_missing_objects(local, remote, monkeypatch):
    local.write(NAME, ARRAYS)
    copy_files(local, remote)
    cat_file = MemoryFileSystem.cat_file

    def refuse_missing(fs, path, **options):
        if not fs.exists(path):
            raise PermissionError("Access Denied")
        return cat_file(fs, path, **options)

    monkeypatch.setattr(MemoryFileSystem, "cat_file", refuse_missing)
    assert_arrays_equal(remote.read(NAME), ARRAYS)


def test_group_opens_in_zarr_and_xarray(local):
    local.write(NAME, ARRAYS)
    group = zarr.open_group(local.resolve_name(NAME), mode="r")
    for name, expected in ARRAYS.items():
        np.testing.assert_array_equal(group[name][...], expected)
    xarray = pytest.importorskip("xarray")
    dataset = xarray.open_zarr(local.resolve_name(NAME), consolidated=False, chunks=None)
    for name in ARRAYS.keys() - {"swapped"}:
        np.testing.assert_array_equal(dataset[name], ARRAYS[name], strict=True)


def test_concatenated_artifact_opens_in_zarr(remote):
    remote.write(NAME, ARRAYS)
    assert sorted(remote.list_sizes(NAME)) == ["c/0", "zarr.json"]
    stored = zarr.open_array(remote.resolve_name(NAME), mode="r")
    for name, entry in stored.attrs["arrays"].items():
        actual = np.ndarray(entry["shape"], entry["dtype"], stored[:], entry["offset"])
        np.testing.assert_array_equal(actual, ARRAYS[name], strict=True)
