"""The runbooks' commands. `integration/test_ray_cluster.py` runs the cloud runbook's jobs on a Ray cluster."""

import shutil
import subprocess
import zipfile

import pytest
import typer.main
import yaml
from ray._private.ray_constants import DASHBOARD_CLIENT_MAX_SIZE
from ray._private.runtime_env.packaging import create_package
from ray.scripts.scripts import cli as ray_cli

from objdisc.cli.app import app
from objdisc.config import resolve_settings
from objdisc.storage.files import write_bytes
from support.runbooks import RUNBOOK_DIRECTORY, find_cloud_commands, get_option_value, read_commands
from support.runs import PROJECT_DIRECTORY

PROGRAMS = {"objdisc": typer.main.get_command(app), "ray": ray_cli}
COMMANDS = [
    command
    for path in sorted(RUNBOOK_DIRECTORY.glob("*.md"))
    for command in read_commands(path.name)
    if command[0] in PROGRAMS
]


def parse_command(program, *arguments):
    """Parse a command line without running it, and return the values of its parameters."""
    command = PROGRAMS[program]
    while hasattr(command, "commands"):
        name, *arguments = arguments
        command = command.commands[name]
    return command.make_context(program, list(arguments)).params


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: " ".join(command[:3]))
def test_command_parses(command, monkeypatch):
    monkeypatch.chdir(PROJECT_DIRECTORY)
    parameters = parse_command(*command)

    if "cluster_config_file" in parameters:
        assert (PROJECT_DIRECTORY / parameters["cluster_config_file"]).is_file()
    if "entrypoint" in parameters:
        _, script, *options = parameters["entrypoint"]
        assert (PROJECT_DIRECTORY / script).is_file()
        assert parse_command("objdisc", (PROJECT_DIRECTORY / script).stem, *options)["out"].startswith("s3://")


def test_settings_request_no_more_gpus_than_the_cluster_can_have():
    ((_, text, *_),) = find_cloud_commands("printf")
    settings = resolve_settings(yaml.safe_load(text.replace("\\n", "\n")))
    cluster_config = yaml.safe_load((PROJECT_DIRECTORY / "cluster.yaml").read_text())

    assert 0 < settings.resources.gpus <= cluster_config["max_workers"]


def test_upload_has_the_package_and_none_of_the_runbooks_data(tmp_path):
    clone = tmp_path / "clone"
    tracked_names = subprocess.check_output(["git", "ls-files"], cwd=PROJECT_DIRECTORY, text=True).splitlines()
    for name in tracked_names:
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(PROJECT_DIRECTORY / name, clone / name)
    (clone / ".gitignore").unlink()  # Ray can be told to disregard it
    data_names = ["submission.zip", "data/annotations/instances_val2017.json"]
    for *_, source, target in find_cloud_commands("aws s3 sync"):
        data_names.append(f"{target if source.startswith('s3://') else source}/0.jpg")
    for name in data_names:
        write_bytes(clone / name, b"data")

    for command in find_cloud_commands("ray job submit"):
        runtime_environment = yaml.safe_load((clone / get_option_value(command, "--runtime-env")).read_text())
        working_directory = clone / get_option_value(command, "--working-dir")
        package_path = tmp_path / "package.zip"
        create_package(working_directory, package_path, True, excludes=runtime_environment["excludes"])

        with zipfile.ZipFile(package_path) as package:
            uploaded_names = set(package.namelist())
        assert uploaded_names >= {name for name in tracked_names if name.startswith(("lib/", "jobs/"))}
        assert uploaded_names.isdisjoint(data_names)
        assert package_path.stat().st_size < DASHBOARD_CLIENT_MAX_SIZE / 2
        package_path.unlink()
