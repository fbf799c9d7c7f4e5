import pytest

from objdisc.config import DINO, DINOV2, ClusterSettings, read_config, resolve_settings
from objdisc.errors import InputError
from objdisc.storage.hashing import compute_cache_key


def test_later_overrides_win_over_the_preset():
    assert resolve_settings().backbone.name == DINOV2
    settings = resolve_settings(
        {"preset": "baseline", "trunk": {"grid": 20}, "seed": 1}, {"seed": 2, "cluster": {"count": 9}}
    )
    assert (settings.backbone.name, settings.backbone.max_grid_size, settings.seed) == (DINO, 20, 2)
    assert (settings.cluster.count, settings.cluster.curate) == (9, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_saved_on_windows_is_read(tmp_path, encoding):
    (tmp_path / "settings.yaml").write_text("base:\r\n  learning_rate: 1e-4\r\n", encoding)
    assert resolve_settings(read_config(tmp_path / "settings.yaml")).base.learning_rate == 1e-4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cluster: {cuont: 3}", "cluster.cuont"),
        ("cluster: {count: 0}", "cluster.count: Input should be greater than 0"),
        ("trunk: {grid: 1}", "trunk.grid"),
        ("backbone: {grid: 20}", "backbone: Extra inputs"),
        ("preset: fast", "preset: Input should be"),
        ("proposals: {type: yolo}", "proposals.type: Input should be 'frozen_rcnn'"),
        ("preset: self_supervised\nembedder: {type: crop}", "extract.crop_size must be greater than 0"),
        ("extract: {crop_size: 0}", "extract.crop_size must be greater than 0"),
        ("seed = 1", "must contain a YAML mapping"),
        ("a: [", "is not YAML"),
        ("seed: 2024-13-45", "seed: Input should be a valid integer"),
        ("cluster: {count: yes}", "cluster.count: .* not a boolean"),
        ("cluster: {count: 30}\ncluster: {curate: false}", "duplicate key 'cluster'"),
        ("clutser:", "clutser: Extra inputs"),
        ('"two\\nlines": 1', "two lines: Extra inputs"),
    ],
)
def test_invalid_setting_is_named(tmp_path, text, message):
    (tmp_path / "settings.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        resolve_settings(read_config(tmp_path / "settings.yaml"))


def test_empty_section_keeps_the_preset(tmp_path):
    (tmp_path / "settings.yaml").write_text("preset: baseline\ntrunk:\ncluster:\n#  count: 3\nlimit:\n")
    assert resolve_settings(read_config(tmp_path / "settings.yaml")) == resolve_settings({"preset": "baseline"})


def test_padded_number_is_decimal(tmp_path):
    (tmp_path / "settings.yaml").write_text("seed: 010")
    assert resolve_settings(read_config(tmp_path / "settings.yaml")).seed == 10


@pytest.mark.parametrize("preset", ["general", "self_supervised", "challenge", "baseline"])
def test_recorded_settings_round_trip(preset):
    settings = resolve_settings({"preset": preset, "embedder": {"trunk": {"weights": "/weights.pth"}}})
    restored = resolve_settings(settings.model_dump(mode="json"))
    assert restored == settings
    assert compute_cache_key(restored.cluster, restored.base) == compute_cache_key(settings.cluster, settings.base)


def test_added_setting_changes_the_key_only_when_it_is_not_default():
    class ExtendedSettings(ClusterSettings):
        iterations: int = 20

    expected_key = compute_cache_key(ClusterSettings())
    assert compute_cache_key(ExtendedSettings()) == compute_cache_key(ExtendedSettings(iterations=20)) == expected_key
    assert compute_cache_key(ExtendedSettings(iterations=21)) != expected_key
