"""Running the `objdisc` command, in this process or in a new one."""

import io
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest.mock import patch

from objdisc.cli import main

OBJDISC = (sys.executable, "-m", "objdisc")


def invoke_cli(*arguments, expect_success=True):
    """Run a command in this process, and fail if it starts Ray. Returns a `subprocess.CompletedProcess`."""
    stdout = io.StringIO()
    stderr = io.StringIO()
    exit_code = 0
    with (
        patch("sys.argv", ["objdisc", *map(str, arguments)]),
        patch("objdisc.execution.ray.executor.open_ray_session", side_effect=AssertionError("Ray was started")),
        redirect_stdout(stdout),
        redirect_stderr(stderr),
    ):
        try:
            main()
        except SystemExit as error:
            exit_code = error.code
    assert (exit_code == 0) == expect_success, stderr.getvalue()
    return subprocess.CompletedProcess(arguments, exit_code, stdout.getvalue(), stderr.getvalue())


def run_cli(*arguments, launcher=OBJDISC, expect_success=True, **environment):
    """Run a command in a new process, with `environment` added to this one's."""
    command = [*launcher, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, env=os.environ | environment)
    assert (result.returncode == 0) == expect_success, result.stderr
    return result
