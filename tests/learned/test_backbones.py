"""Small networks with random weights, against their own library's output."""

import json

import cv2
import numpy as np
import pytest

from dfisher import DfisherError, Network
from dfisher.sources.decoding import DecodedImage

pytestmark = pytest.mark.slow

PIXELS = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
MEAN, STD = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 16}
TIMM_VIT = {"img_size": 64, "embed_dim": 16, "depth": 2, "num_heads": 2}
TIMM_SWIN = {"img_size": 64, "embed_dim": 8, "depths": [1, 1, 1], "num_heads": [1, 1, 1]}


def describe_pixels(directory, **settings):
    network = Network(network=str(directory), half=False, **settings)
    [descriptors] = network.describe([DecodedImage.from_array(PIXELS)])
    return descriptors


@pytest.fixture
def batch():
    torch = pytest.importorskip("torch", reason="the extra 'deep' is not installed")
    torch.manual_seed(0)
    with torch.no_grad():
        yield torch.tensor((PIXELS / 255 - MEAN) / STD).float().permute(2, 0, 1)[None]


@pytest.fixture
def save_timm(tmp_path, batch):
    timm = pytest.importorskip("timm", reason="the extra 'deep' is not installed")
    from safetensors.torch import save_file

    def save_timm(architecture, **arguments):
        model = timm.create_model(architecture, num_classes=3, **arguments).eval()
        save_file(model.state_dict(), tmp_path / "model.safetensors")
        pretrained = model.pretrained_cfg | {"mean": MEAN, "std": STD, "input_size": [3, 64, 64]}
        config = {"architecture": architecture, "num_classes": 3, "model_args": arguments}
        (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": pretrained}))
        return model

    return save_timm


@pytest.fixture
def save_transformers(tmp_path, batch):
    transformers = pytest.importorskip("transformers", reason="the extra 'deep' is not installed")

    def save_transformers(model_type, auto_class="AutoModel", **arguments):
        config = transformers.AutoConfig.for_model(model_type, **arguments)
        model = getattr(transformers, auto_class).from_config(config).eval()
        model.save_pretrained(tmp_path)
        preprocessor = {"image_mean": MEAN, "image_std": STD, "rescale_factor": 1 / 255}
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(preprocessor))
        return model

    return save_transformers


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def rewrite_checkpoint(directory, transform):
    from safetensors.torch import load, save_file

    path = directory / "model.safetensors"
    save_file(transform(load(path.read_bytes())), path, {"format": "pt"})


def assert_tokens_match(descriptors, grid, class_token=None):
    """``grid`` is (side, side, D)."""
    values, patches = descriptors
    if class_token is not None:
        np.testing.assert_allclose(values[0], class_token, rtol=2e-3, atol=2e-3)
        assert patches[0].tolist() == [0.5, 0.5, 1, 1]
        values, patches = values[1:], patches[1:]
    side = len(grid)
    assert (values.dtype, len(values)) == (np.float16, side**2)
    np.testing.assert_allclose(patches[:, 2:], 1 / side)
    columns, rows = (patches[:, :2] * side).astype(int).T
    np.testing.assert_allclose(values, np.asarray(grid)[rows, columns], rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize(
    ("architecture", "arguments", "has_class_token"),
    [
        ("vit_tiny_patch16_224", TIMM_VIT, True),
        ("vit_tiny_patch16_224", TIMM_VIT | {"reg_tokens": 9}, True),  # 26 tokens, over 5²
        ("deit_tiny_distilled_patch16_224", TIMM_VIT, True),
        ("vit_wee_patch16_reg1_gap_256", TIMM_VIT, False),
    ],
)
def test_timm_transformer_tokens(
    save_timm, batch, tmp_path, architecture, arguments, has_class_token
):
    model = save_timm(architecture, **arguments)
    model.blocks[0].register_forward_hook(lambda *call: outputs.setdefault(1, call[-1]))
    outputs = {}
    outputs[-1] = model.forward_features(batch)
    for layer, [tokens] in outputs.items():
        grid, class_token = tokens[-16:].reshape(4, 4, -1), tokens[0] if has_class_token else None
        assert_tokens_match(describe_pixels(tmp_path, layer=layer), grid, class_token)


def test_timm_feature_maps(save_timm, batch, tmp_path):
    model = save_timm("test_resnet")
    assert_tokens_match(
        describe_pixels(tmp_path), model.forward_features(batch)[0].permute(1, 2, 0)
    )
    assert len(describe_pixels(tmp_path, layer=3).values) == 8 * 8
    with pytest.raises(DfisherError, match=r"from 1 to 5.*got 6"):
        describe_pixels(tmp_path, layer=6)


def test_timm_channels_last_feature_map(save_timm, batch, tmp_path):
    model = save_timm("swin_tiny_patch4_window7_224", **TIMM_SWIN)
    assert_tokens_match(describe_pixels(tmp_path), model.forward_features(batch)[0])


def test_timm_size_overrides_the_pretrained_input_size(save_timm, tmp_path):
    save_timm("vit_tiny_patch16_224", **TIMM_VIT)
    assert len(describe_pixels(tmp_path, size=96).values) == 1 + 6 * 6


def test_timm_rejects_missing_keys_and_pickles(save_timm, tmp_path):
    import torch

    model = save_timm("test_resnet")
    update_json(tmp_path / "config.json", model_args={"num_classes": 0})
    rewrite_checkpoint(tmp_path, lambda old: {k: v for k, v in old.items() if "layer2" not in k})
    with pytest.raises(DfisherError, match=r"Missing key.*layer2"):
        describe_pixels(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(DfisherError, match=r"No such file.*model.safetensors"):
        describe_pixels(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "arguments"),
    [
        ("dinov2", {}),
        ("dinov2_with_registers", {"num_register_tokens": 9}),  # 26 tokens, over 5²
        ("vit", {}),
        ("deit", {}),
        ("clip_vision_model", {"intermediate_size": 16}),
    ],
)
def test_transformers_tokens(save_transformers, batch, tmp_path, model_type, arguments):
    model = save_transformers(model_type, **VIT, **arguments)
    options = {} if "dinov2" in model_type else {"interpolate_pos_encoding": True}
    [tokens] = model(batch, **options).last_hidden_state
    descriptors = describe_pixels(tmp_path, size=64)
    assert_tokens_match(descriptors, tokens[-16:].reshape(4, 4, -1), tokens[0])


def test_transformers_hierarchical_tokens(save_transformers, batch, tmp_path):
    arguments = {"embed_dim": 8, "depths": [1, 1, 1], "num_heads": [1, 1, 1], "window_size": 4}
    output = save_transformers("swin", image_size=64, **arguments)(batch, output_hidden_states=True)
    assert_tokens_match(describe_pixels(tmp_path, size=64), output[0].reshape(4, 4, -1))
    expected = output.hidden_states[1].reshape(8, 8, -1)
    assert_tokens_match(describe_pixels(tmp_path, size=64, layer=1), expected)


def test_transformers_feature_maps(save_transformers, batch, tmp_path):
    model = save_transformers("resnet", embedding_size=8, hidden_sizes=[8, 12, 16], depths=[1] * 3)
    states = model(batch, output_hidden_states=True).hidden_states
    for layer in 2, -1:
        descriptors = describe_pixels(tmp_path, size=64, layer=layer)
        assert_tokens_match(descriptors, states[layer][0].permute(1, 2, 0))
    with pytest.raises(DfisherError, match=r"from 1 to 3.*got 4"):
        describe_pixels(tmp_path, layer=4)


def test_classifier_checkpoint_without_pooler_is_accepted(save_transformers, batch, tmp_path):
    model = save_transformers("vit", "AutoModelForImageClassification", image_size=64, **VIT)
    [tokens] = model.vit(batch).last_hidden_state
    assert_tokens_match(describe_pixels(tmp_path, size=64), tokens[1:].reshape(4, 4, -1), tokens[0])


@pytest.mark.parametrize(
    "transform",
    [
        lambda tensors: {f"module.{name}": value for name, value in tensors.items()},
        lambda tensors: {name: value for name, value in tensors.items() if "cls_token" not in name},
    ],
    ids=["all renamed", "one missing"],
)
def test_checkpoint_with_missing_keys_is_rejected(save_transformers, tmp_path, transform):
    save_transformers("dinov2", **VIT)
    rewrite_checkpoint(tmp_path, transform)
    with pytest.raises(DfisherError, match=r"checkpoint has no values.*cls_token"):
        describe_pixels(tmp_path)


@pytest.mark.parametrize(
    ("file_name", "values", "message"),
    [
        ("config.json", {"num_hidden_layers": 3}, "checkpoint has no values"),
        ("config.json", {"num_hidden_layers": 1}, "more blocks than config.json"),
        ("config.json", {"intermediate_size": 8}, "mismatch"),
        ("preprocessor_config.json", {"do_flip_channel_order": True}, "do_flip_channel_order=True"),
        ("preprocessor_config.json", {"do_normalize": False}, "do_normalize=False"),
        ("preprocessor_config.json", {"rescale_factor": 1 / 127.5}, "rescale_factor=0.0078"),
    ],
)
def test_unusable_config_is_rejected(save_transformers, tmp_path, file_name, values, message):
    save_transformers("vit", "AutoModelForImageClassification", **VIT)
    update_json(tmp_path / file_name, **values)
    with pytest.raises(DfisherError, match=message):
        describe_pixels(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "arguments", "message"),
    [
        ("vit_mae", VIT, "output is random"),
        ("vit_mae", VIT | {"mask_ratio": 0.0}, "output is random"),
        ("yolos", VIT | {"image_size": [64, 64], "num_detection_tokens": 9}, "not a grid"),
        ("t5", {"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 8}, "encoder-decoder"),
    ],
)
def test_output_that_is_not_a_patch_grid_is_rejected(
    save_transformers, tmp_path, model_type, arguments, message
):
    save_transformers(model_type, **arguments)
    with pytest.raises(DfisherError, match=message):
        describe_pixels(tmp_path, size=64)


@pytest.mark.parametrize("size", [32, 45])
def test_resizing_in_the_backbone_matches_opencv(save_timm, tmp_path, size):
    """An accelerator resizes a padded batch itself. The same code runs here on the CPU."""
    from dfisher.features.backbones import load_backbone

    save_timm("test_resnet")
    backbone, batches = load_backbone(tmp_path, size, -1, half=False), []
    backbone.model.conv1.register_forward_pre_hook(lambda _, inputs: batches.extend(inputs))
    images = [PIXELS, PIXELS[:size, :size], PIXELS[:47, :61], PIXELS[:63, :size]]
    backbone.extract_tokens(images)
    actual = 255 * (batches[0].permute(0, 2, 3, 1).numpy() * STD + MEAN)
    expected = [cv2.resize(image, (size, size), interpolation=cv2.INTER_AREA) for image in images]
    np.testing.assert_allclose(actual, expected, atol=1.01)
    assert np.abs(actual - expected).mean() < 0.2


def test_accelerator_matches_cpu(save_timm, tmp_path):
    import torch

    from dfisher.features.backbones import load_backbone

    if not torch.accelerator.is_available():
        pytest.skip("PyTorch finds no accelerator")
    save_timm("vit_tiny_patch16_224", **TIMM_VIT)
    images = [PIXELS, PIXELS[:32, :32], PIXELS[:47, :61]]
    expected = load_backbone(tmp_path, 32, -1, False, "cpu").extract_tokens(images)
    actual = load_backbone(tmp_path, 32, -1, False).extract_tokens(images)
    np.testing.assert_allclose(actual, expected, atol=0.02)
