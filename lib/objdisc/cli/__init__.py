"""The `objdisc` command. It parses options and prints; the workflows do the work."""

import sys

from objdisc.errors import InputError
from objdisc.execution.ray.session import remove_driver_thread_limit


def main(*command: str) -> None:
    """Run the command line in `sys.argv`. The scripts in `jobs/` pass their command's name as `command`."""
    remove_driver_thread_limit()  # before numpy is imported
    from objdisc.cli.app import app
    from objdisc.cli.output import stderr

    try:
        app([*command, *sys.argv[1:]], prog_name="objdisc")
    except (InputError, OSError) as error:
        stderr.print(f"objdisc: {error}")
        sys.exit(1)
