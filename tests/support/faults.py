"""Injects faults into a run's own processes when they open or commit a chosen file.

Python imports this file as `sitecustomize` in every process that has `FaultInjector.environment`.
"""

import errno
import json
import os
import re
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path


class FaultInjector:
    def __init__(self, directory):
        self._directory = directory
        directory.mkdir(exist_ok=True)
        shutil.copy(__file__, directory / "sitecustomize.py")
        self.environment = {"PYTHONPATH": os.pathsep.join([str(directory), str(Path(__file__).parents[2] / "lib")])}
        self.set_faults()

    def set_faults(self, *faults):
        """Set the faults of the processes that start from now on.

        Each is (pattern, action, maximum count). The pattern matches "open PATH" or "commit PATH". The action is
        "kill", "disk_full" or "hang".
        """
        (self._directory / "faults.json").write_text(json.dumps(faults))
        for flag_path in self._directory.glob("triggered-*"):
            flag_path.unlink()

    def get_triggered_pids(self, fault_index=0):
        pids = (path.read_text() for path in self._directory.glob(f"triggered-{fault_index}-*"))
        return [int(pid) for pid in pids if pid]

    def wait_until_triggered(self, process):
        while not self.get_triggered_pids():
            assert process.poll() is None, process.communicate()
            time.sleep(0.1)

    def find_commits(self, pattern):
        """Return the matches of `pattern` in the paths that were renamed into place, once per rename."""
        return re.findall(pattern, (self._directory / "commits").read_text())


def _inject_fault(directory, fault_index, action, max_count):
    for count in range(max_count):
        try:
            with (directory / f"triggered-{fault_index}-{count}").open("x") as flag_file:
                flag_file.write(str(os.getpid()))
        except FileExistsError:
            continue
        if action == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if action == "disk_full":
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        time.sleep(600)  # "hang", while the test kills a process


def _is_hashing():
    """An image crashes its decoder, and not the driver that hashes it."""
    return any(frame.f_code.co_name == "compute_file_digest" for frame, _ in traceback.walk_stack(sys._getframe()))


def _install_audit_hook(directory):
    faults = json.loads((directory / "faults.json").read_text())
    commit_log = os.open(directory / "commits", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def audit(event, arguments):
        if event not in ("open", "os.rename"):
            return
        is_commit = event == "os.rename"
        path = str(arguments[1] if is_commit else arguments[0])
        if "triggered-" in path:
            return
        for fault_index, (pattern, action, max_count) in enumerate(faults):
            if re.search(pattern, f"{'commit' if is_commit else 'open'} {path}") and not _is_hashing():
                _inject_fault(directory, fault_index, action, max_count)
        if is_commit:
            os.write(commit_log, f"{path}\n".encode(errors="replace"))

    sys.addaudithook(audit)


if __name__ == "sitecustomize":
    _install_audit_hook(Path(__file__).parent)
