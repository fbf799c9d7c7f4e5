"""An exclusive lock on a directory. A killed holder leaves nothing that a user must remove."""

import fcntl
import itertools
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from objdisc.errors import InputError
from objdisc.storage.files import list_files, write_bytes
from objdisc.storage.paths import RemotePath, StoragePath

LOCK_NAME = ".lock"
LEASE_RENEWAL_SECONDS = 2.0
LEASE_TIMEOUT_SECONDS = 20.0


def lock_directory(directory: StoragePath) -> AbstractContextManager[Callable[[], None]]:
    """Lock `directory` for a `with` block, or raise `InputError` if it is locked.

    The context manager yields a function that raises `InputError` if another process has taken over the lock.
    """
    return _hold_lease(directory) if isinstance(directory, RemotePath) else _hold_flock(directory)


def is_locked(directory: StoragePath) -> bool:
    """Return whether a live process holds the lock. In object storage, this can take `LEASE_TIMEOUT_SECONDS`."""
    if isinstance(directory, RemotePath):
        return _wait_for_renewal(directory, _read_leases(directory))
    try:
        with (directory / LOCK_NAME).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


def _make_locked_error(directory: StoragePath) -> InputError:
    return InputError(f"another run is using {directory}; wait for it, stop it, or choose another --out")


@contextmanager
def _hold_flock(directory: Path) -> Iterator[Callable[[], None]]:
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / LOCK_NAME).open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _make_locked_error(directory) from None
        yield lambda: None


@contextmanager
def _hold_lease(directory: RemotePath) -> Iterator[Callable[[], None]]:
    """Object storage has no locks, so the holder keeps rewriting a counter. This needs no synchronized clocks."""
    other_leases = _read_leases(directory)
    if _wait_for_renewal(directory, other_leases):
        raise _make_locked_error(directory)
    for name in other_leases:
        (directory / LOCK_NAME / name).unlink(missing_ok=True)
    lease_path = directory / LOCK_NAME / uuid.uuid4().hex
    released = threading.Event()
    revoked = threading.Event()

    def renew_lease() -> None:
        for counter in itertools.count(1):
            if released.wait(LEASE_RENEWAL_SECONDS):
                return
            with suppress(OSError):  # the holder's own I/O reports a persistent error
                if not lease_path.is_file():
                    revoked.set()
                    return
                write_bytes(lease_path, b"%d" % counter)

    def check_lease() -> None:
        if revoked.is_set():
            raise InputError(f"another run took over {directory} after this run's lease expired")

    write_bytes(lease_path, b"0")
    renewal_thread = threading.Thread(target=renew_lease, daemon=True)
    renewal_thread.start()
    try:
        if _read_leases(directory).keys() - {lease_path.name}:  # two processes started simultaneously
            raise _make_locked_error(directory)
        yield check_lease
    finally:
        released.set()
        renewal_thread.join()
        with suppress(OSError):
            lease_path.unlink(missing_ok=True)


def _read_leases(directory: RemotePath) -> dict[str, bytes]:
    leases = {}
    for name, path in list_files(directory / LOCK_NAME).items():
        with suppress(FileNotFoundError):
            leases[name] = path.read_bytes()
    return leases


def _wait_for_renewal(directory: RemotePath, leases: dict[str, bytes]) -> bool:
    """Return true once one of `leases` is renewed, or false once all are released or expired."""
    deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
    while leases and time.monotonic() < deadline:
        time.sleep(LEASE_RENEWAL_SECONDS / 4)
        current_leases = _read_leases(directory)
        if current_leases != leases:
            return bool(current_leases)
    return False
