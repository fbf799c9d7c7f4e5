import errno
import signal
import stat
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from objdisc.data.sources import list_images
from objdisc.errors import InputError
from objdisc.storage import output_directories
from objdisc.storage.files import list_files, write_bytes
from objdisc.storage.output_directories import JOURNAL_NAME, create_output_directory
from objdisc.storage.records import write_json

FILES = {"coco.json": b"{}", "images/a.jpg": b"a"}
KILLED_WRITER_SCRIPT = """
import pathlib, signal, sys
from objdisc.storage import output_directories as module
from objdisc.storage.files import write_bytes

move_file = module._move_file
module._move_file = lambda source, target: (
    signal.raise_signal(signal.SIGKILL) if target.name == sys.argv[2] else move_file(source, target)
)
with module.create_output_directory(pathlib.Path(sys.argv[1])) as directory:
    for name in (".made-by-objdisc", "stale/deep/b.jpg", "last.json"):
        write_bytes(directory / name, b"")
    if sys.argv[2] == "staging":
        signal.raise_signal(signal.SIGKILL)
"""


def write_directory(directory, before_publishing=lambda: None):
    with create_output_directory(directory) as staging_directory:
        for name, content in FILES.items():
            write_bytes(staging_directory / name, content)
        before_publishing()


def read_files(directory):
    return {name: path.read_bytes() for name, path in list_files(directory).items()}


def test_files_appear_only_at_the_end(storage_directory):
    def check_unpublished():
        assert not FILES.keys() & list_files(storage_directory).keys()

    write_directory(storage_directory, check_unpublished)

    assert read_files(storage_directory.parent) == {f"directory/{name}": content for name, content in FILES.items()}


def test_full_disk_leaves_no_file(storage_directory):
    with pytest.raises(OSError, match="No space"):
        write_directory(storage_directory, Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))

    assert not list_files(storage_directory.parent)


def test_failed_move_is_rolled_back(bucket, monkeypatch):
    move_file = output_directories._move_file

    def fail_at_last_file(source, target):
        if target.name == "coco.json":
            raise PermissionError
        move_file(source, target)

    monkeypatch.setattr(output_directories, "_move_file", fail_at_last_file)

    with pytest.raises(PermissionError):
        write_directory(bucket / "output")

    assert not list_files(bucket)


@pytest.mark.parametrize("is_working_directory", [False, True])
def test_concurrent_writer_is_refused(tmp_path, monkeypatch, is_working_directory):
    directory = tmp_path / "output"
    if is_working_directory:
        directory.mkdir()
        monkeypatch.chdir(directory)

    def start_second_writer():
        with pytest.raises(InputError, match="another process is writing"):
            write_directory(directory)

    write_directory(directory, start_second_writer)

    assert read_files(directory) == FILES


@pytest.mark.parametrize(("output", "kill_point"), [("../output", "staging"), (".", "staging"), (".", "last.json")])
def test_killed_writer_leaves_no_input_image_and_does_not_block_the_next(tmp_path, output, kill_point):
    (tmp_path / "photo.jpg").write_bytes(b"photo")
    working_directory = tmp_path / "working"
    working_directory.mkdir()
    directory = (working_directory / output).resolve()
    command = [sys.executable, "-c", KILLED_WRITER_SCRIPT, output, kill_point]
    assert subprocess.run(command, cwd=working_directory).returncode == -signal.SIGKILL
    assert [image.id for image in list_images(tmp_path)] == ["photo.jpg"]
    assert not (tmp_path / "output").exists()

    write_directory(directory)

    assert read_files(directory) == FILES
    assert not [*tmp_path.rglob("stale"), *tmp_path.rglob(".*")]


def test_interrupted_publication_is_rolled_back_unless_a_user_added_a_file(storage_directory):
    write_json(storage_directory / JOURNAL_NAME, {"files": ["images/stale.jpg"]})
    write_bytes(storage_directory / "images/stale.jpg", b"stale")
    write_bytes(storage_directory / "images/user.jpg", b"user")

    with pytest.raises(InputError, match="is in use"):
        write_directory(storage_directory)
    (storage_directory / "images/user.jpg").unlink(missing_ok=False)
    write_directory(storage_directory)

    assert read_files(storage_directory) == FILES


def test_file_that_appears_meanwhile_is_kept(tmp_path):
    with pytest.raises(InputError, match="is in use"):
        write_directory(tmp_path / "output", lambda: write_bytes(tmp_path / "output/coco.json", b"user"))

    assert read_files(tmp_path) == {"output/coco.json": b"user"}


def test_directory_with_a_link_to_another_is_refused(tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "output").mkdir()
    (tmp_path / "output/images").symlink_to(tmp_path / "photos")

    with pytest.raises(InputError, match="is in use"):
        write_directory(tmp_path / "output")


def test_linked_empty_directory_keeps_its_link_and_permissions(tmp_path):
    (tmp_path / "target").mkdir(0o700)
    (tmp_path / "link").symlink_to("target")

    write_directory(tmp_path / "link")

    assert (tmp_path / "link").is_symlink()
    assert read_files(tmp_path / "target") == FILES
    assert stat.S_IMODE((tmp_path / "target").stat().st_mode) == 0o700


def test_working_directory_is_filled_in_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    write_directory(Path())

    assert read_files(Path()) == FILES


def test_bind_mount_is_filled_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(Path, "rename", Mock(side_effect=OSError(errno.EBUSY, "Device or resource busy")))

    write_directory(tmp_path)

    assert read_files(tmp_path) == FILES
