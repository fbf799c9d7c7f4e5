import time

import pytest

from objdisc.errors import InputError
from objdisc.storage import locking
from objdisc.storage.files import list_files, write_bytes
from objdisc.storage.locking import is_locked, lock_directory


@pytest.fixture(autouse=True)
def shorten_leases(monkeypatch):
    monkeypatch.setattr(locking, "LEASE_RENEWAL_SECONDS", 0.1)
    monkeypatch.setattr(locking, "LEASE_TIMEOUT_SECONDS", 3)


def test_lock_is_exclusive_until_released(storage_directory):
    assert not is_locked(storage_directory)

    with lock_directory(storage_directory) as check_lock:
        assert is_locked(storage_directory)
        with pytest.raises(InputError, match="another run is using"), lock_directory(storage_directory):
            pass
        check_lock()

    assert not is_locked(storage_directory)


def test_stale_lease_expires(bucket):
    write_bytes(bucket / ".lock/stale", b"7")

    with lock_directory(bucket):
        assert "stale" not in list_files(bucket / ".lock")


def test_holder_detects_revoked_lease(bucket):
    def revoke_until_detected(check_lock):
        # A renewal in progress can recreate the lease, so one deletion is not enough.
        for _ in range(100):
            for lease_path in list_files(bucket / ".lock").values():
                lease_path.unlink(missing_ok=True)
            time.sleep(0.2)
            check_lock()

    with lock_directory(bucket) as check_lock, pytest.raises(InputError, match="took over"):
        revoke_until_detected(check_lock)
