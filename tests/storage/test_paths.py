import itertools
from pathlib import Path

import pytest

from objdisc.errors import InputError
from objdisc.storage.files import list_files, write_bytes
from objdisc.storage.paths import parse_path


def test_remote_path_keeps_query():
    assert str(parse_path("s3://bucket//runs/?region=eu-west-1") / "a") == "s3://bucket/runs/a?region=eu-west-1"


def test_file_uri_is_local_path():
    assert parse_path("file:///data/a%20b") == Path("/data/a b")


def test_uri_with_password_is_rejected():
    with pytest.raises(InputError, match="no password"):
        parse_path("s3://key:se/cret@bucket/a")


def test_unknown_scheme_is_rejected():
    with pytest.raises(InputError, match="cannot open nonsense"):
        parse_path("nonsense://a/b").exists()


def test_transient_errors_are_retried(s3_server, bucket):
    request_counter = itertools.count()
    s3_server.should_fail = lambda method, path: next(request_counter) % 8 < 2

    for number in range(3):
        write_bytes(bucket / str(number), b"%d" % number)

    assert [path.read_bytes() for path in list_files(bucket).values()] == [b"0", b"1", b"2"]
