"""A real Ray cluster on loopback, whose nodes do not have the package installed."""

import json
import os
import secrets
import socket
import subprocess
import sysconfig
import tempfile
import time
import urllib.request
import venv
from contextlib import ExitStack, contextmanager
from pathlib import Path

from huggingface_hub.constants import HF_HOME

from support.processes import get_process_tree, kill_processes
from support.runbooks import find_cloud_commands
from support.runs import PROJECT_DIRECTORY

HOST = "127.0.0.2"  # on loopback; for 127.0.0.1, a joining node would look up the machine's external address


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class RayCluster:
    def __init__(self, home, cleanup_stack):
        self._home = home
        self._cleanup_stack = cleanup_stack
        # This environment imports our libraries by path, and so ignores the .pth file that installs the package.
        venv.create(home / "venv", symlinks=True)
        next(home.glob("venv/lib/*/site-packages")).joinpath("libraries.pth").write_text(sysconfig.get_path("purelib"))
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        port = find_free_port()
        self.address = f"{HOST}:{port}"
        self.dashboard_port = find_free_port()
        self.metrics_port = find_free_port()
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "HOME": str(home),
            "HF_HOME": HF_HOME,
            "PATH": f"{home}/venv/bin:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_health_check_period_ms": "1000",  # a lost node is noticed sooner
            "RAY_API_SERVER_ADDRESS": f"http://127.0.0.1:{self.dashboard_port}",
        }
        self._python = str(home / "venv/bin/python")
        self._ray_command = [self._python, "-m", "ray.scripts.scripts"]
        ports = f"--port {port} --dashboard-port {self.dashboard_port} --metrics-export-port {self.metrics_port}"
        self._start_node(f"--head {ports} --num-cpus 0")

    def add_node(self, cpus, gpus=0):
        return self._start_node(f"--address {self.address} --num-cpus {cpus} --num-gpus {gpus}")

    def kill_node(self, node):
        if node.poll() is None:
            kill_processes(get_process_tree(node))
            node.wait()

    def submit_job(self, script_name, *options):
        """Submit a script of `jobs/` with the command that the runbook gives."""
        (command,) = find_cloud_commands("jobs/run.py")
        return self.start_command(*command[: command.index("jobs/run.py")], f"jobs/{script_name}.py", *options)

    def start_command(self, program, *arguments):
        """Start a `ray` command line in the project's directory."""
        assert program == "ray"
        process = subprocess.Popen(
            [*self._ray_command, *map(str, arguments)],
            env=self.environment,
            cwd=PROJECT_DIRECTORY,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self._cleanup_stack.callback(self.kill_node, process)
        return process

    def run_driver(self, script_path, *arguments):
        environment = self.environment | {"RAY_ADDRESS": self.address, "PYTHONPATH": str(PROJECT_DIRECTORY / "lib")}
        job_config = {"runtime_env": {"env_vars": {"PYTHONPATH": environment["PYTHONPATH"]}}}
        environment["RAY_JOB_CONFIG_JSON_ENV_VAR"] = json.dumps(job_config)  # as `ray job submit` passes it
        command = [self._python, "-P", script_path, *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)

    def read_metrics(self):
        headers = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        request = urllib.request.Request(f"http://{HOST}:{self.metrics_port}/metrics", headers=headers)
        with urllib.request.urlopen(request) as response:
            return response.read().decode()

    def _start_node(self, options):
        # Nodes that share a temporary directory overwrite each other's code.
        node_directory = Path(tempfile.mkdtemp(prefix="", dir=self._home))
        options += f" --block --node-ip-address {HOST} --object-store-memory {2**28} --temp-dir {node_directory}"
        options += f" --dashboard-agent-listen-port {find_free_port()} --min-worker-port 0 --max-worker-port 0"
        environment = self.environment | {"PYTHONUNBUFFERED": "1"}
        if "--head" not in options:
            environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # 0 forbids joining
        log_path = node_directory / "start.log"
        with log_path.open("w") as log_file:
            command = [*self._ray_command, "start", *options.split()]
            node = subprocess.Popen(command, env=environment, cwd=self._home, stdout=log_file, stderr=log_file)
        self._cleanup_stack.callback(self.kill_node, node)
        while "Ray runtime started" not in log_path.read_text():
            assert node.poll() is None, log_path.read_text()
            time.sleep(0.2)
        return node


@contextmanager
def start_ray_cluster():
    """Yield a cluster whose only node is a head with no CPU for workers."""
    with ExitStack() as stack:
        home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))  # short, for Ray's sockets
        yield RayCluster(Path(home), stack)
