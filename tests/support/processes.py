"""Starting, tracing and killing the processes of a run."""

import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil

from support.runs import PROJECT_DIRECTORY

POLL_INTERVAL_SECONDS = 0.5

# Python imports this in every process, Ray's workers included.
_TRACE_SCRIPT = """
import os, sys
log = os.open(os.environ["OPENED_FILES"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
sys.addaudithook(lambda event, args: event == "open" and os.write(log, f"{args[0]}\\n".encode(errors="replace")))
"""


def trace_file_opens(directory):
    """Return an environment in which every opened path is appended to `directory`/opened."""
    (directory / "sitecustomize.py").write_text(_TRACE_SCRIPT)
    import_paths = filter(None, [str(directory), os.environ.get("PYTHONPATH")])
    return {"PYTHONPATH": os.pathsep.join(import_paths), "OPENED_FILES": str(directory / "opened")}


@contextmanager
def start_process(*command, **environment):
    """Yield a process in a new session. At the end, it and its descendants are killed, by id."""
    with subprocess.Popen(
        list(map(str, command)),
        env=os.environ | environment,
        cwd=PROJECT_DIRECTORY,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore SIGINT
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill_processes(get_process_tree(process))


def run_and_list_listeners(*command, timeout_seconds=600, **environment):
    """Run a command that must succeed, and poll the sockets on which it and its descendants accept traffic.

    Returns:
        The `CompletedProcess`, and the distinct pairs of a process's command line and a socket's local IP address.
    """
    listeners = set()
    deadline = time.monotonic() + timeout_seconds
    with start_process(*command, **environment) as process:
        while process.returncode is None:
            assert time.monotonic() < deadline, f"{command} timed out"
            for member in get_process_tree(process):
                with suppress(psutil.NoSuchProcess, psutil.AccessDenied):  # it has just exited
                    listeners.update(
                        (" ".join(member.cmdline()), connection.laddr.ip)
                        for connection in member.net_connections()
                        if connection.status in (psutil.CONN_LISTEN, psutil.CONN_NONE)  # TCP, UDP
                    )
            with suppress(subprocess.TimeoutExpired):
                stdout, stderr = process.communicate(timeout=POLL_INTERVAL_SECONDS)
    assert process.returncode == 0, stderr
    return subprocess.CompletedProcess(command, 0, stdout, stderr), sorted(listeners)


def get_process_tree(process):
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def kill_processes(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def wait_for_exit(processes, timeout_seconds=30):
    """Return the processes that are still alive after `timeout_seconds`."""

    def is_alive(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + timeout_seconds
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.2)
    return list(filter(is_alive, processes))
