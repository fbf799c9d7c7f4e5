import itertools

import pytest

from objdisc.data.download import ARCHIVES, MAX_RETRIES, get_challenge_data
from objdisc.errors import InputError
from support.builders import save_image, save_json
from support.servers import add_challenge_archives, serve_files

FAULTS = {"cut": "IncompleteRead", "wrong_bytes": "SHA256", "html": "SHA256", "unavailable": "503"}


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with serve_files({}) as server:
        yield server


@pytest.fixture
def archives(tmp_path, server):
    for name in ("VOCdevkit/VOC2007/JPEGImages/1.jpg", "train2014/2.jpg", "val2017/3.jpg"):
        save_image(tmp_path / "source" / name)
    for name in ("train2014", "val2017"):
        save_json(tmp_path / f"source/annotations/instances_{name}.json", name)
    return add_challenge_archives(server, tmp_path / "source", tmp_path / "archives")


def test_download_extracts_members_and_removes_archives(tmp_path, archives):
    paths = get_challenge_data(tmp_path / "data", archives)

    assert (paths["labeled"] / "JPEGImages/1.jpg").is_file()
    assert (paths["images"] / "2.jpg").is_file()
    assert paths["heldout_truth"].read_text() == '"val2017"'
    assert {path.name for path in (tmp_path / "data").iterdir()} == {"VOCdevkit", "train2014", "val2017", "annotations"}


def test_second_call_downloads_nothing(tmp_path, archives, server):
    expected = get_challenge_data(tmp_path / "data", archives)
    server.files.clear()

    assert get_challenge_data(tmp_path / "data", archives) == expected


def test_existing_data_in_nested_layout_is_reused(tmp_path, archives):
    save_json(tmp_path / "data/coco/boxes/train2014/2.txt", "not images")
    expected = save_image(tmp_path / "data/coco/images/train2014/7.jpg").parent

    assert get_challenge_data(tmp_path / "data", archives)["images"] == expected


@pytest.mark.parametrize("fault", FAULTS)
def test_download_is_retried_after_a_fault(tmp_path, archives, server, fault):
    server.faults["/train2014.zip"] = iter([fault, fault])

    paths = get_challenge_data(tmp_path / "data", archives)

    assert (paths["images"] / "2.jpg").read_bytes() == (tmp_path / "source/train2014/2.jpg").read_bytes()
    assert server.get_paths.count("/train2014.zip") == 3


@pytest.mark.parametrize(("fault", "cause"), FAULTS.items())
def test_persistent_fault_gives_one_line_and_leaves_no_partial_data(tmp_path, archives, server, fault, cause):
    server.faults["/train2014.zip"] = itertools.repeat(fault)

    with pytest.raises(InputError, match=rf"^cannot download .*train2014\.zip.*{cause}.*$"):
        get_challenge_data(tmp_path / "data", archives)

    assert server.get_paths.count("/train2014.zip") == 1 + MAX_RETRIES
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["VOCdevkit"]


def test_every_archive_has_an_https_url_and_a_checksum():
    for archive in ARCHIVES.values():
        assert archive.url.startswith("https://")
        assert len(bytes.fromhex(archive.sha256)) == 32
