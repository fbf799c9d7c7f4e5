"""These tests start no Ray."""

import os
import subprocess
import sys
from pathlib import Path

from objdisc.execution.ray.session import use_offline_environment

THREAD_COUNT_SCRIPT = """
import contextlib, threadpoolctl, objdisc.cli
with contextlib.suppress(SystemExit):
    objdisc.cli.main("--version")
import numpy
print(threadpoolctl.threadpool_info()[0]["num_threads"])
"""


def test_offline_environment_is_set_and_then_restored(monkeypatch, tmp_path):
    for name in ("RAY_USAGE_STATS_REPORT_URL", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "AWS_EC2_METADATA_DISABLED"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "1")
    monkeypatch.setenv("HOME", str(tmp_path))
    original_environment = dict(os.environ)
    with use_offline_environment():
        assert (Path.home() / "ray_bootstrap_config.yaml").read_text().strip() == "{}"
        assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        assert (os.environ["RAY_USAGE_STATS_REPORT_URL"], os.environ["AWS_EC2_METADATA_DISABLED"]) == ("", "true")
    assert dict(os.environ) == original_environment
    assert not list(tmp_path.iterdir())


def test_numpy_keeps_all_threads_on_a_job_driver():
    environment = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    driver_count, default_count = (
        subprocess.check_output([sys.executable, "-c", THREAD_COUNT_SCRIPT], env=environment | extra).split()[-1]
        for extra in ({"RAY_ADDRESS": "127.0.0.1:1", "OMP_NUM_THREADS": "1"}, {})
    )
    assert driver_count == default_count
