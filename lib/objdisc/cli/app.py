"""The command tree. A command that needs torch imports its workflow when it runs, so that `--help` stays fast."""

from typing import Annotated

import typer

import objdisc
from objdisc.cli import check_command, evaluate_command, pipeline_commands, result_commands, vocabulary_commands

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.add_typer(check_command.app)
app.add_typer(pipeline_commands.app)
app.add_typer(result_commands.app)
app.add_typer(evaluate_command.app)
app.add_typer(vocabulary_commands.app)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"objdisc {objdisc.__version__}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Finds the object classes that nobody labelled, and trains a detector for each."""
