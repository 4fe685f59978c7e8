import dataclasses
import pickle
import tomllib

import cloudpickle
import pytest

from dfisher import DfisherError
from dfisher.config.experiment import list_presets, parse_assignment, resolve_settings
from dfisher.config.reference import format_settings
from dfisher.maths.descriptors.sift import Sift


def test_later_layers_override_and_paths_are_relative_to_the_config_file(tmp_path):
    (tmp_path / "x.toml").write_text(
        'preset = "paper"\nseed = 3\ntest = "VOC#test"\n'
        '[train.web]\nsource = "s3://b/web"\nclasses = {car = ["auto", "van"], cat = "kitten"}\n'
        "[vocabulary]\ngaussians = 64\ndimensions = 32\n"
    )
    settings = resolve_settings(
        {"vocabulary.gaussians": 8, "train.web.cap": 9}, config=tmp_path / "x.toml"
    )
    vocabulary, web = settings.channels["sift"].vocabulary, settings.train["web"]
    assert (settings.preset, settings.seed, settings.test.source) == (
        "paper",
        3,
        f"{tmp_path}/VOC#test",
    )
    assert (vocabulary.gaussians, vocabulary.dimensions) == (8, 32)
    assert (web.source, web.cap) == ("s3://b/web", 9)
    assert web.classes == {"car": ("auto", "van"), "cat": ("kitten",)}


def test_global_channel_setting_overrides_per_channel_preset_value():
    channels = resolve_settings(
        {"fisher.pyramid": "2X2", "channels.sift.fisher.pyramid": "1x1"}
    ).channels
    assert [each.fisher.pyramid for each in channels.values()] == [("1x1",), ("2x2",)]


def test_main_module_descriptor_is_recorded_after_pickle_round_trip(monkeypatch):
    descriptor_type = dataclasses.make_dataclass(
        "Custom", [("every", int, 4)], namespace={"describe": None}
    )
    descriptor_type.__module__ = "__main__"
    monkeypatch.setattr("__main__.Custom", descriptor_type, raising=False)
    channel = resolve_settings({"channels.custom": descriptor_type(every=3)}).channels["custom"]
    cloudpickle.loads(cloudpickle.dumps(descriptor_type))
    assert channel.description == {"descriptor": "__main__:Custom", "every": 3}


def test_channels_can_be_enabled_and_disabled():
    settings = resolve_settings(
        {"preset": "paper", "channels.colour": True, "channels.sift": False}
    )
    assert list(settings.channels) == ["colour"]


@pytest.mark.parametrize(
    ("text", "value"),
    [("a=3", 3), ("a = 0.5", 0.5), ("a=true", True), ("a=4bit", "4bit"), ('a=["x"]', ["x"])],
)
def test_values_on_the_command_line_need_no_quotes(text, value):
    assert parse_assignment(text) == {"a": value}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"gaussians": 8}, "no setting gaussians. Did you mean vocabulary.gaussians?"),
        ({"vocabulary.gausians": 8}, "Did you mean vocabulary.gaussians?"),
        ({"channels.sift.stepp": 8}, "sift has no setting 'stepp'; it has patch, step"),
        ({"channels.sift.patch": 30}, "multiple of 4"),
        ({"channels.surf": True}, "no descriptor 'surf'"),
        ({"channels.x.descriptor": "pathlib:Path"}, "not a dataclass with a describe"),
        ({"fisher.pyramid": "3"}, "rows x columns"),
        ({"fisher.codes": "2bit"}, "'1bit', '4bit'"),
        ({"preset": "fast"}, "no preset 'fast'. Choose from: best"),
        ({"train": {"a+b": "x"}}, "'a+b' cannot be a name"),
        ({"train": {"test": "x"}}, "cannot be called 'test'"),
        ({"train": "directory"}, "train must be a table"),
    ],
)
def test_invalid_setting_is_named_in_the_error(settings, message):
    with pytest.raises(DfisherError) as error:
        resolve_settings(settings)
    assert message in str(error.value)


@pytest.mark.parametrize("preset", sorted(set(list_presets()) - {"deep"}))
def test_formatted_settings_round_trip_and_omit_secrets(preset):
    overrides = {"preset": preset, "train": {"é": {"source": "/x", "classes": {"a b": "c"}}}}
    text = format_settings(resolve_settings(overrides, {"storage_options.secret": "dummy-secret"}))
    assert "dummy-secret" not in text
    assert "# The distance between neighbouring patches" in text or preset.startswith("bosch")
    assert format_settings(resolve_settings(tomllib.loads(text))) == text


def test_unpickled_settings_know_their_encodings_without_importing_descriptors(monkeypatch):
    settings = resolve_settings({"preset": "bosch", "channels.sift": True})
    pickled, expected = pickle.dumps(settings), settings.histogram_channels
    assert "encoded_as" not in settings.model_dump_json()
    monkeypatch.setattr("dfisher.config.descriptors.BUILT_IN", {})
    assert pickle.loads(pickled).histogram_channels == expected != ()


@pytest.mark.parametrize("step", [1, -1])
def test_dotted_key_adds_to_a_short_form_in_the_same_mapping(step):
    overrides = {
        "channels.sift": Sift(patch=48),
        "channels.sift.fisher.power": 1,
        "train.web": "s3://bucket/web",
        "train.web.cap": 9,
    }
    settings = resolve_settings(dict([*overrides.items()][::step]))
    sift, web = settings.channels["sift"], settings.train["web"]
    assert (sift.build_descriptor().patch, sift.fisher.power) == (48, 1)
    assert (web.source, web.cap) == ("s3://bucket/web", 9)
