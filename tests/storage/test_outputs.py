import json
import os
import socket
import stat
from pathlib import Path

import pytest

from objdisc.errors import InputError
from objdisc.storage.files import write_bytes
from objdisc.storage.outputs import open_output_file, validate_output_file


def is_json_list(path):
    return isinstance(json.loads(path.read_bytes()), list)


def write_output(path, input_paths=()):
    validate_output_file(path, is_json_list, input_paths)
    with open_output_file(path) as file:
        file.write(b"[1]")


@pytest.mark.parametrize("content", [None, b"", b"[0, 0]"])
def test_missing_empty_or_own_file_is_written(storage_directory, content):
    path = storage_directory / "output.json"
    if content is not None:
        write_bytes(path, content)

    write_output(path)

    assert path.read_bytes() == b"[1]"


@pytest.mark.parametrize("content", [b"{}", b"\xff\xd8\xff", b"[" * 100_000], ids=["object", "binary", "nested"])
def test_unrelated_file_is_refused(tmp_path, content):
    (tmp_path / "output.json").write_bytes(content)

    with pytest.raises(InputError, match="is not an earlier output"):
        write_output(tmp_path / "output.json")


@pytest.mark.parametrize("create_link", [Path.symlink_to, Path.hardlink_to])
def test_link_to_input_is_refused(tmp_path, create_link):
    (tmp_path / "input.json").write_text("[]")
    create_link(tmp_path / "link", tmp_path / "input.json")

    with pytest.raises(InputError, match="is an input"):
        write_output(tmp_path / "link", [tmp_path / "input.json"])


@pytest.mark.parametrize(
    ("name", "message"), [(".", "is a directory"), ("file/output", "not a directory"), ("loop", "not a directory")]
)
def test_unwritable_path_is_refused(tmp_path, name, message):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")

    with pytest.raises(InputError, match=message):
        write_output(tmp_path / name)


@pytest.mark.parametrize("target_exists", [False, True])
def test_symbolic_link_is_written_through(tmp_path, target_exists):
    (tmp_path / "link").symlink_to("target")
    if target_exists:
        (tmp_path / "target").touch()

    write_output(tmp_path / "link")

    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "target").read_bytes() == b"[1]"


def test_replaced_file_keeps_its_permissions(tmp_path):
    (tmp_path / "output").touch(0o600)

    write_output(tmp_path / "output")

    assert stat.S_IMODE((tmp_path / "output").stat().st_mode) == 0o600


def test_failed_write_keeps_the_earlier_output(tmp_path):
    (tmp_path / "output").write_text("[0]")

    with pytest.raises(TypeError), open_output_file(tmp_path / "output") as file:
        file.writelines([b"[", None])

    assert [path.read_text() for path in tmp_path.iterdir()] == ["[0]"]


def test_named_pipe_is_written_through(tmp_path):
    os.mkfifo(tmp_path / "pipe")

    with os.fdopen(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_output(tmp_path / "pipe")

        assert reader.read() == b"[1]"
    assert (tmp_path / "pipe").is_fifo()


def test_stdout_is_appended_to(capfd):
    os.write(1, b"header ")

    write_output(Path("/dev/stdout"))

    assert capfd.readouterr().out == "header [1]"


def test_socket_descriptor_is_written_through():
    reader, writer = socket.socketpair()
    with reader, writer:
        write_output(Path(f"/dev/fd/{writer.fileno()}"))

        assert reader.recv(16) == b"[1]"
