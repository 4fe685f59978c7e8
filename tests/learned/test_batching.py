"""How images reach a network, and how a local cluster is sized for one. No GPU is needed."""

import os
from types import SimpleNamespace

import dask.system
import numpy as np
import pytest
import simplejpeg

import dfisher
from dfisher import Descriptors, Network, Sift
from dfisher.execution import local_cluster
from dfisher.features.reading import ChunkReader, IdentityEncoder
from dfisher.maths.float16 import widen_float16
from dfisher.sources.decoding import DecodedImage, decode_image


@pytest.mark.parametrize("shape", [(2**8, 2**8), (2**16, 1), (1, 5), (4, 1), (1, 1), (0, 3)])
def test_widen_float16_matches_numpy(shape):
    bits = np.arange(2**16, dtype=np.uint16)[::-1]
    values = np.roll(bits, 2**13).view(np.float16)[: np.prod(shape)].reshape(shape)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(widen_float16(values), values.astype("f4"), strict=True)


def test_each_descriptor_receives_its_own_batch_size(monkeypatch):
    batch_sizes = {Network: [], Sift: []}

    def describe_corner(descriptor, images):
        batch_sizes[type(descriptor)].append(len(images))
        return [Descriptors(image.grey[:1, :1], np.ones((1, 4))) for image in images]

    monkeypatch.setattr(Network, "batch_size", 20)
    for descriptor_type in batch_sizes:
        monkeypatch.setattr(descriptor_type, "describe", describe_corner)
    images = [DecodedImage.from_array(np.full((2, 2), index, np.uint8)) for index in range(25)]
    images[3] = None
    channels = {"deep": (Network(), IdentityEncoder()), "sift": (Sift(), IdentityEncoder())}
    arrays = ChunkReader(None, 512).encode(images, channels).arrays

    assert batch_sizes == {Network: [19, 5], Sift: [7, 8, 4, 5]}
    for channel in arrays.values():
        assert channel["values"].ravel().tolist() == [index for index in range(25) if index != 3]
        assert channel["counts"].tolist() == [index != 3 for index in range(25)]


def test_colour_first_decoding_changes_grey_only_by_rounding():
    pixels = np.random.default_rng(0).integers(64, 192, size=(60, 90, 3), dtype=np.uint8)
    content = simplejpeg.encode_jpeg(pixels)
    expected, actual = decode_image(content, 40), decode_image(content, 40, colour_first=True)
    np.testing.assert_array_equal(actual.rgb, expected.rgb)
    np.testing.assert_allclose(actual.grey.astype(int), expected.grey, atol=1)


@pytest.mark.parametrize(
    ("preset", "gpu_count", "workers", "expected"),
    [
        ("deep", 1, None, (4, 4)),
        ("deep", 2, None, (8, 2)),
        ("deep", 8, None, (16, 1)),
        ("deep", 1, 3, (3, 1)),
        ("deep", 0, None, (16, 1)),
        ("paper", 1, None, (16, 1)),
    ],
)
def test_local_cluster_size(
    monkeypatch, data_directory, tmp_path, preset, gpu_count, workers, expected
):
    def raise_size(n_workers, threads_per_worker, **_):
        raise SystemExit(n_workers, threads_per_worker)

    monkeypatch.setattr(dask.system, "CPU_COUNT", 16)
    monkeypatch.setattr(local_cluster, "_count_accelerators", lambda: gpu_count)
    monkeypatch.setattr(local_cluster, "LocalCluster", raise_size)
    train = {"a": data_directory / "a"}
    with pytest.raises(SystemExit) as caught:
        dfisher.run(tmp_path, train=train, preset=preset, workers=workers, progress=False)
    assert caught.value.args == expected


@pytest.mark.parametrize(("visible", "expected"), [("", ["0", "1", "0"]), ("5,2", ["5", "2", "5"])])
def test_workers_take_visible_gpus_round_robin(monkeypatch, visible, expected):
    for index, gpu in enumerate(expected):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        local_cluster._AssignGpu(2).setup(SimpleNamespace(name=index))
        assert os.environ["CUDA_VISIBLE_DEVICES"] == gpu
