import pytest

from objdisc.errors import InputError
from objdisc.storage.files import (
    as_local_path,
    atomic_write,
    copy_path,
    list_files,
    read_text,
    read_yaml,
    remove_directory,
    write_bytes,
)


def read_files(directory):
    return {name: path.read_bytes() for name, path in list_files(directory).items()}


def test_failed_write_preserves_existing_file(storage_directory):
    def fail_while_writing():
        with atomic_write(storage_directory / "file") as temporary_path:
            temporary_path.write_text("partial")
            raise RuntimeError

    write_bytes(storage_directory / "file", b"complete")

    with pytest.raises(RuntimeError):
        fail_while_writing()

    assert read_files(storage_directory) == {"file": b"complete"}


def test_copied_directory_round_trips(storage_directory, tmp_path):
    expected = {"a": b"1", "nested/b": b"2"}
    for name, content in expected.items():
        write_bytes(tmp_path / "source" / name, content)

    copy_path(tmp_path / "source", storage_directory)

    with as_local_path(storage_directory) as local_directory:
        assert read_files(local_directory) == expected


def test_directory_is_empty_after_removal(storage_directory):
    write_bytes(storage_directory / "nested/file", b"")
    remove_directory(storage_directory)
    assert not list_files(storage_directory)


@pytest.mark.parametrize("read", [read_text, read_yaml])
def test_non_utf8_text_is_rejected(tmp_path, read):
    (tmp_path / "file").write_bytes("café au lait".encode("latin-1"))

    with pytest.raises(InputError, match="is not UTF-8"):
        read(tmp_path / "file")
