"""Paths in object storage, through pyarrow's file systems. Local paths are `pathlib.Path`."""

import functools
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

import tenacity

from objdisc.errors import InputError

READ_CHUNK_BYTES = 2**24  # in object storage, each read is a request

_PERMANENT_ERRORS = re.compile("ACCESS_DENIED|NO_SUCH_BUCKET|INVALID_ACCESS_KEY|SIGNATURE_DOES_NOT_MATCH")


def _is_transient_error(error: BaseException) -> bool:
    # pyarrow sets no errno for network and service errors.
    return type(error) is OSError and error.errno is None and not _PERMANENT_ERRORS.search(str(error))


retry_transient_errors = tenacity.retry(
    retry=tenacity.retry_if_exception(_is_transient_error),
    wait=tenacity.wait_random_exponential(0.2, max=5),
    stop=tenacity.stop_after_delay(30),
    reraise=True,
)


class FileStat(NamedTuple):
    st_size: int
    st_mtime_ns: int


@dataclass(frozen=True, order=True)
class RemotePath:
    """The subset of `pathlib.Path` that the package uses, for an object store."""

    bucket_uri: str  # such as s3://bucket
    key: PurePosixPath
    query: str = ""  # such as ?region=eu-west-1
    cached_stat: FileStat | None = field(default=None, compare=False, repr=False)  # from a listing

    def __str__(self) -> str:
        escaped_key = re.sub(r"[%?#\t\r\n]", lambda match: f"%{ord(match[0]):02X}", str(self.key))
        return self.bucket_uri + escaped_key + self.query

    def __truediv__(self, name: str | PurePosixPath) -> RemotePath:
        return RemotePath(self.bucket_uri, self.key / name, self.query)

    @property
    def parent(self) -> RemotePath:
        return RemotePath(self.bucket_uri, self.key.parent, self.query)

    @property
    def parts(self) -> tuple[str, ...]:
        return self.key.parts

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def stem(self) -> str:
        return self.key.stem

    @property
    def suffix(self) -> str:
        return self.key.suffix

    def resolve(self) -> RemotePath:
        return self

    def exists(self) -> bool:
        return self.is_file() or self.is_dir()

    def is_file(self) -> bool:
        return bool(self.cached_stat or self._call_filesystem("get_file_info").is_file)

    def is_dir(self) -> bool:
        return not self.cached_stat and self._call_filesystem("get_file_info").type.name == "Directory"

    def stat(self) -> FileStat:
        if self.cached_stat:
            return self.cached_stat
        file_info = self._call_filesystem("get_file_info")
        if not file_info.is_file:
            raise FileNotFoundError(f"{self} does not exist")
        return _to_stat(file_info)

    @retry_transient_errors
    def rglob(self, pattern: str) -> list[RemotePath]:
        """List the matching files at any depth. Unlike `Path.rglob`, it omits directories."""
        from pyarrow.fs import FileSelector

        filesystem, prefix = to_arrow_path(self)
        entries = filesystem.get_file_info(FileSelector(prefix, allow_not_found=True, recursive=True))
        files = (
            replace(self / entry.path[len(prefix) + 1 :], cached_stat=_to_stat(entry))
            for entry in entries
            if entry.is_file
        )
        return [file for file in files if file.key.match(pattern)]

    def open(self, mode: str) -> Any:
        """Open the file for binary reading, the only supported `mode`."""
        return self._call_filesystem("open_input_file")

    @retry_transient_errors
    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return bytes(file.read())

    def unlink(self, missing_ok: bool) -> None:
        try:
            self._call_filesystem("delete_file")
        except FileNotFoundError:
            if not missing_ok:
                raise

    @retry_transient_errors
    def upload(self, source: Path) -> None:
        """Replace this object by the local file `source`."""
        from pyarrow.fs import LocalFileSystem, copy_files

        filesystem, target = to_arrow_path(self)
        copy_files(str(source), target, source_filesystem=LocalFileSystem(), destination_filesystem=filesystem)

    @retry_transient_errors
    def _call_filesystem(self, method_name: str) -> Any:
        filesystem, path = to_arrow_path(self)
        return getattr(filesystem, method_name)(path)


type StoragePath = Path | RemotePath


def parse_path(path: str | os.PathLike[str] | StoragePath) -> StoragePath:
    """Parse a local path, or any URI that pyarrow supports."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else str(path)
    if not re.match(r"[A-Za-z][A-Za-z0-9+.-]*://", text):
        return Path(text).expanduser()
    uri = urlsplit(text, allow_fragments=False)
    if uri.scheme == "file":
        return Path(unquote(uri.path))
    if ":" in text.partition("://")[2].rpartition("@")[0].partition("/")[0]:
        raise InputError("a URI must contain no password, because it is recorded; set credentials in the environment")
    key = PurePosixPath("/", unquote(uri.path).lstrip("/"))
    return RemotePath(f"{uri.scheme}://{uri.netloc}", key, uri.query and f"?{uri.query}")


def is_remote(path: StoragePath) -> bool:
    """Return whether `path` is in object storage."""
    return isinstance(path, RemotePath)


def get_relative_path(path: StoragePath, directory: StoragePath) -> PurePosixPath:
    """Return `path` relative to `directory`, which must be one of its ancestors."""
    return PurePosixPath(*path.parts[len(directory.parts) :])


def to_arrow_path(path: StoragePath) -> tuple[Any, str]:
    """Return pyarrow's file system for `path`, or None for a local path, and the path within that file system."""
    if isinstance(path, Path):
        return None, str(path)
    filesystem, root = _open_filesystem(f"{path.bucket_uri}/{path.query}")
    return filesystem, f"{root.rstrip('/')}{path.key}".rstrip("/")


@functools.cache
def _open_filesystem(uri: str) -> tuple[Any, str]:
    from pyarrow import ArrowException
    from pyarrow.fs import FileSystem, S3FileSystem

    try:
        filesystem, root = FileSystem.from_uri(uri)
    except (ArrowException, ValueError, ImportError) as error:
        raise InputError(f"cannot open {uri}: {error}") from error
    if isinstance(filesystem, S3FileSystem):
        # A small file is then written by one request, not by a multipart upload of three. No URI sets this option.
        _, (options,) = filesystem.__reduce__()
        filesystem = S3FileSystem(**options | {"allow_delayed_open": True})
    return filesystem, root


def _to_stat(file_info: Any) -> FileStat:
    # Listings and single requests report different fractions of a second.
    return FileStat(file_info.size, (file_info.mtime_ns or 0) // 10**9 * 10**9)
