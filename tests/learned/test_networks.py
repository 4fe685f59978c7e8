import json
import os
import subprocess
import sys

import cv2
import numpy as np
import pytest
from click.testing import CliRunner

import dfisher
from dfisher import DfisherError, Network
from dfisher.cli import main
from dfisher.config.settings import ChannelSettings
from dfisher.execution.executor import SerialExecutor
from dfisher.features import networks
from dfisher.maths.fisher.pooling import pool_descriptors
from dfisher.sources.decoding import DecodedImage
from dfisher.sources.loading import load_image

PIXELS = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
PREPROCESSOR_CONFIG = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
SMALL_VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 16}
CONFIGS = {
    "dinov2": SMALL_VIT,
    "resnet": {"embedding_size": 8, "hidden_sizes": [8, 12, 16], "depths": [1, 1, 1]},
}


@pytest.fixture
def save_model(tmp_path):
    """Save a small network with random weights. Return it, and its directory."""
    torch = pytest.importorskip("torch", reason="the extra 'deep' is not installed")
    transformers = pytest.importorskip("transformers", reason="the extra 'deep' is not installed")

    def save_model(model_type="dinov2", seed=0):
        torch.manual_seed(seed)
        config = transformers.AutoConfig.for_model(model_type, **CONFIGS[model_type])
        model = transformers.AutoModel.from_config(config).eval()
        model.save_pretrained(tmp_path / model_type)
        (tmp_path / model_type / "preprocessor_config.json").write_text(
            json.dumps(PREPROCESSOR_CONFIG)
        )
        return model, str(tmp_path / model_type)

    return save_model


def describe_pixels(pixels=PIXELS, **settings):
    [descriptors] = Network(**{"size": 64, **settings}).describe([DecodedImage.from_array(pixels)])
    return descriptors


def test_missing_extra_reports_install_command(tmp_path):
    script = "import sys, dfisher; sys.modules['torch'] = None; "
    script += f"dfisher.Network(network={str(tmp_path)!r}).describe([])"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[deep]"' in result.stderr


def test_directory_revision_is_content_checksum(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net").mkdir()
    (tmp_path / "net/model.safetensors").write_bytes(b"one")
    first = Network(network="net")
    assert first == Network(network=str(tmp_path / "net"), revision=first.revision)
    (tmp_path / "net/model.safetensors").write_bytes(b"other")
    assert Network(network="net") != first
    with pytest.raises(ValueError, match="no longer revision"):
        Network(network="net", revision=first.revision)


def test_default_size_is_224_except_for_timm():
    assert Network() == Network(size=224)
    assert Network(network="timm/resnet18.a1_in1k").size == 0


@pytest.mark.slow
def test_half_precision_is_close_to_float32(save_model):
    _, directory = save_model()
    expected = describe_pixels(network=directory, half=False).values
    actual = describe_pixels(network=directory).values
    assert np.abs(actual - expected).max() < 0.05 * np.abs(expected).max()


@pytest.mark.slow
def test_backbone_is_cached_and_uses_opencv_thread_count(save_model):
    import torch

    _, directory = save_model()
    networks._load_backbone.cache_clear()
    thread_counts, before = [], (torch.get_num_threads(), cv2.getNumThreads())
    backbone = networks._load_backbone(Network(network=directory, size=64))
    backbone.model.register_forward_hook(lambda *_: thread_counts.append(torch.get_num_threads()))
    torch.set_num_threads(2)
    cv2.setNumThreads(1)
    try:
        for _ in range(2):
            describe_pixels(network=directory)
        assert (thread_counts, torch.get_num_threads()) == ([1, 1], 2)
    finally:
        torch.set_num_threads(before[0])
        cv2.setNumThreads(before[1])


@pytest.mark.slow
def test_missing_directory_and_pickled_weights_are_rejected(save_model, tmp_path):
    with pytest.raises(DfisherError, match="no such directory"):
        describe_pixels(network=str(tmp_path / "missing"))
    _, directory = save_model()
    (tmp_path / "dinov2/model.safetensors").rename(tmp_path / "dinov2/pytorch_model.bin")
    with pytest.raises(DfisherError, match="Cannot load the network"):
        describe_pixels(network=directory)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["pooled", "fisher"])
def test_deep_preset_runs_from_cli_and_reports_bias(save_model, data_directory, tmp_path, encoding):
    _, network = save_model("resnet")
    settings = {"network": network, "size": 64, "encoding": encoding}
    arguments = [f"--set=channels.deep.{key}={value}" for key, value in settings.items()]
    arguments += ["--set=vocabulary.gaussians=4", "--set=audit.leaks=off", "--workers=1"]
    arguments += [
        f"--train=a={data_directory}/a",
        f"--test={data_directory}/test",
        f"--out={tmp_path}/run",
    ]
    result = CliRunner().invoke(main, ["run", "--preset=deep", *arguments])
    assert result.exit_code == 0, result.output
    assert "biases the comparison" in (tmp_path / "run/report.html").read_text()

    model, image = dfisher.Model.load(tmp_path / "run"), data_directory / "test/down/2-0.jpg"
    assert len(model.vocabularies) == (encoding == "fisher")
    score = model.predict(image)["down"].item()
    assert model.heat_map(image, "down").score == pytest.approx(score, abs=0.02)


@pytest.mark.slow
def test_fisher_channel_is_judged_by_pooled_features_from_the_same_pass(
    save_model, data_directory, tmp_path
):
    network = Network(network=save_model("resnet")[1], size=64)
    image_counts = []
    networks._load_backbone(network).model.register_forward_hook(
        lambda _, inputs, __: image_counts.append(len(inputs[0]))
    )

    def recommend(encoding, name):
        channel = {"network": network.network, "size": 64, "encoding": encoding}
        settings = {"channels.deep": channel, "vocabulary.gaussians": 4, "audit.leaks": "off"}
        sources = {"train": {n: data_directory / n for n in "ab"}, "test": data_directory / "test"}
        run = dfisher.Run(tmp_path / name, **sources, preset="deep", settings=settings)
        run.context.executor = SerialExecutor()
        run.fit_vocabularies()
        image_counts.clear()
        run.encode()
        return sum(image_counts), run.evaluate().summary.recommendations

    image_count, recommendations = recommend("fisher", "first")
    assert recommendations.features == f"pooled features of {network.network}"
    assert recommend("pooled", "second") == (image_count, recommendations)
    assert recommend("pooled", "first") == (0, recommendations)


@pytest.mark.slow
@pytest.mark.usefixtures("save_model")
def test_pretrained_nearest_neighbours_share_class(sample_data):
    if not (name := os.environ.get("DFISHER_TEST_NETWORK")):
        pytest.skip("DFISHER_TEST_NETWORK does not name a network to download")
    files = [
        f for path in (sample_data / "imagenet").glob("*/") for f in sorted(path.iterdir())[:6]
    ]
    descriptors = Network(network=name).describe([load_image(file, 512) for file in files])
    vectors = np.array([pool_descriptors(each).ravel() for each in descriptors])
    nearest = (vectors @ vectors.T - np.eye(len(files))).argmax(axis=1)
    assert np.mean([f.parent == files[i].parent for f, i in zip(files, nearest, strict=True)]) > 0.8


@pytest.mark.parametrize(
    ("network", "encoding", "expected"),
    [
        ("facebook/dinov2-small", None, "fisher"),
        ("timm/resnet18.a1_in1k", None, "pooled"),
        ("timm/resnet18.a1_in1k", "fisher", "fisher"),
    ],
)
def test_timm_networks_are_pooled_by_default(network, encoding, expected):
    channel = ChannelSettings(descriptor="deep", network=network, encoding=encoding)
    assert channel.encoded_as == expected
