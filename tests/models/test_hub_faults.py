"""The real hub client, with a loopback server as its endpoint."""

import itertools
import json
import logging

import pytest
from huggingface_hub import constants

from objdisc.config import DINO, BackboneSettings
from objdisc.errors import InputError
from objdisc.models.open_vocabulary.checkpoint import PretrainedCheckpoint
from objdisc.models.weights import resolve_weights_path
from support.servers import serve_files

REPO_ID = f"timm/{DINO}"
COMMIT = "a" * 40
WEIGHTS = b"weights" * 100
INFO_PATH = f"/api/models/{REPO_ID}/revision/main"
WEIGHTS_PATHS = [f"/{REPO_ID}/resolve/{revision}/model.safetensors" for revision in ("main", COMMIT)]
FAULTS = {"cut": "without sending complete message body", "html": "file should be of size 700", "unavailable": "503"}


def fetch_backbone():
    return resolve_weights_path(BackboneSettings(name=DINO))


def fetch_checkpoint():
    return PretrainedCheckpoint(REPO_ID).fetch_directory() / "model.safetensors"


with_each_fetch_function = pytest.mark.parametrize("fetch", [fetch_backbone, fetch_checkpoint])


@pytest.fixture(autouse=True)
def hub(monkeypatch, tmp_path):
    tree = [{"type": "file", "path": "model.safetensors", "size": len(WEIGHTS), "oid": "b" * 40}]
    files = {
        INFO_PATH: json.dumps({"id": REPO_ID, "sha": COMMIT}).encode(),
        f"/api/models/{REPO_ID}/tree/{COMMIT}": json.dumps(tree).encode(),
        **dict.fromkeys(WEIGHTS_PATHS, WEIGHTS),
    }
    with serve_files(files, {"X-Repo-Commit": COMMIT, "ETag": "b" * 40}) as server:
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        yield server


@with_each_fetch_function
@pytest.mark.parametrize("fault", FAULTS)
def test_download_is_retried_after_a_fault(hub, fetch, fault):
    hub.faults = {path: iter([fault]) for path in (INFO_PATH, *WEIGHTS_PATHS)}

    assert fetch().read_bytes() == WEIGHTS


@with_each_fetch_function
@pytest.mark.parametrize(("fault", "cause"), FAULTS.items())
def test_persistent_fault_gives_one_line_and_caches_nothing(hub, fetch, fault, cause, caplog):
    hub.faults = dict.fromkeys(WEIGHTS_PATHS, itertools.repeat(fault))

    with pytest.raises(InputError, match=rf"^cannot download {REPO_ID} .*{cause}.*$"):
        fetch()

    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    hub.faults = {}
    assert fetch().read_bytes() == WEIGHTS


def test_html_page_instead_of_json_gives_one_line(hub):
    hub.faults[INFO_PATH] = itertools.repeat("html")

    with pytest.raises(InputError, match=rf"^cannot download {REPO_ID} .*$"):
        fetch_checkpoint()


@pytest.mark.parametrize(
    ("fetch", "message"),
    [(fetch_backbone, "check trunk.name"), (fetch_checkpoint, "neither a directory nor on the hub")],
)
def test_absent_model_is_not_retried(hub, fetch, message):
    hub.files.clear()

    with pytest.raises(InputError, match=f"^.*{message}.*404.*$"):
        fetch()

    assert len(hub.get_paths) <= 1


@with_each_fetch_function
def test_offline_mode_makes_no_request(hub, fetch, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    with pytest.raises(InputError, match="offline mode"):
        fetch()

    assert not hub.get_paths


def test_invalid_repository_name_gives_one_line():
    with pytest.raises(InputError, match=r"^the model no/such/directory is neither a directory nor on the hub.*$"):
        PretrainedCheckpoint("no/such/directory").fetch_directory()
