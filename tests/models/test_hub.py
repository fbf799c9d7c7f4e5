"""The hub client's download functions are mocked, so no test makes a request."""

from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import constants
from huggingface_hub.errors import OfflineModeIsEnabled

from objdisc.errors import InputError
from objdisc.models.hub import MAX_TIMEOUT_SECONDS, fetch_model_directory, fetch_model_file

HUGE_TIMEOUT_SECONDS = 1_500_000_000


def get_timeouts():
    return constants.HF_HUB_ETAG_TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT


@pytest.fixture(autouse=True)
def download(monkeypatch, tmp_path):
    """A mock that each download calls with the timeouts in effect. The local cache is `tmp_path`."""
    download = Mock(return_value=str(tmp_path / "downloaded"))
    real_snapshot_download = huggingface_hub.snapshot_download

    def download_snapshot(repo_id, allow_patterns, local_files_only=False):
        if local_files_only:
            return real_snapshot_download(repo_id, allow_patterns=allow_patterns, local_files_only=True)
        return download(*get_timeouts())

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda repo_id, file_name: download(*get_timeouts()))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download_snapshot)
    return download


def write_cached_file(cache_directory, file_name):
    """Add a file of `owner/model` to a hub cache, and return its path."""
    revision = "a" * 40
    model_directory = cache_directory / "models--owner--model"
    (model_directory / "refs").mkdir(parents=True)
    (model_directory / "refs/main").write_text(revision)
    path = model_directory / "snapshots" / revision / file_name
    path.parent.mkdir(parents=True)
    path.write_bytes(b"content")
    return path


@pytest.mark.parametrize(
    "fetch",
    [lambda: fetch_model_file("owner/model", "model.safetensors"), lambda: fetch_model_directory("owner/model")],
)
@pytest.mark.parametrize(("timeout", "expected"), [(HUGE_TIMEOUT_SECONDS, MAX_TIMEOUT_SECONDS), (10, 10)])
def test_timeouts_are_capped_during_a_download(download, monkeypatch, tmp_path, fetch, timeout, expected):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", timeout)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", timeout)

    assert fetch() == tmp_path / "downloaded"

    download.assert_called_once_with(expected, expected)
    assert get_timeouts() == (timeout, timeout)


def test_timeouts_are_restored_after_a_failed_download(download, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", HUGE_TIMEOUT_SECONDS)
    download.side_effect = OfflineModeIsEnabled("offline")

    with pytest.raises(InputError, match="offline"):
        fetch_model_file("owner/model", "model.safetensors")

    assert constants.HF_HUB_ETAG_TIMEOUT == HUGE_TIMEOUT_SECONDS


def test_cached_weights_are_not_downloaded(download, tmp_path):
    path = write_cached_file(tmp_path, "model.safetensors")

    assert fetch_model_file("owner/model", "model.safetensors") == path
    assert fetch_model_directory("owner/model") == path.parent
    download.assert_not_called()


def test_cached_directory_without_weights_is_downloaded(tmp_path):
    write_cached_file(tmp_path, "config.json")

    assert fetch_model_directory("owner/model") == tmp_path / "downloaded"
