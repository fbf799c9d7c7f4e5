"""The commands of the runbooks, so that tests run what users are told to run."""

import shlex
from string import Template

from support.runs import PROJECT_DIRECTORY

RUNBOOK_DIRECTORY = PROJECT_DIRECTORY / "runbooks"


def read_commands(runbook_name, bucket="s3://my-bucket"):
    """Return the arguments of each command in a runbook's code blocks, with its shell variables expanded."""
    text = (RUNBOOK_DIRECTORY / runbook_name).read_text().replace("\\\n", " ")
    bucket_uri = str(bucket).rstrip("/")
    variables = {"BUCKET": bucket_uri}
    commands = []
    for line in text.splitlines():
        if not line.startswith("    "):
            continue
        line = line.replace("${BUCKET#s3://}", bucket_uri.removeprefix("s3://"))
        arguments = shlex.split(Template(line).safe_substitute(variables), comments=True)
        name, is_assignment, value = arguments[0].partition("=")
        if is_assignment:
            variables[name] = value
        else:
            commands.append(arguments)
    return commands


def find_cloud_commands(words, bucket="s3://my-bucket"):
    """Return the commands of the cloud runbook that contain `words`. There must be at least one."""
    commands = [command for command in read_commands("cloud.md", bucket) if words in " ".join(command)]
    assert commands, f"cloud.md has no command with {words!r}"
    return commands


def get_option_value(command, option):
    return command[command.index(option) + 1]
