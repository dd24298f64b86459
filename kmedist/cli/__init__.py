"""The ``kmedist`` command. Each command parses, calls the library and prints.

Commands import the library inside their bodies, so that ``--help`` is quick.
"""

import shlex
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from kmedist import __version__, context
from kmedist.cli.command import as_command, print_error
from kmedist.cli.commands import (
    compare,
    conditional,
    demo,
    doctor,
    embed,
    evaluate,
    explain,
    fit,
    gram,
    info,
    ingest,
    predict,
    report,
    squash,
)
from kmedist.cli.console import INTERRUPTED, USER_ERROR, print_result, run_program

# In the order of --help.
_COMMANDS = (
    demo.demo,
    ingest.ingest,
    info.info,
    embed.embed,
    gram.gram,
    fit.fit,
    evaluate.evaluate,
    predict.predict,
    explain.explain,
    compare.compare,
    conditional.conditional,
    squash.squash,
    report.report,
    doctor.doctor,
)

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _function in _COMMANDS:
    app.command()(as_command(_function))


@app.callback(invoke_without_command=True)
def _root(
    invocation: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Learn from distributions: examples that are sets of points. Start with `kmedist demo`."""
    if version:
        print_result(f"kmedist {__version__}")
        raise typer.Exit
    if invocation.invoked_subcommand is None:
        print_result(invocation.get_help())
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command that the arguments name, by default the process's own, and exit."""
    words = list(sys.argv[1:] if arguments is None else arguments)
    with context.using(command_line=shlex.join(["kmedist", *words])):
        run_program(lambda: _dispatch(words))


def _dispatch(arguments: list[str]) -> int | None:
    """Let Typer parse the arguments and run their command. Gives the exit status."""
    try:
        return app(arguments, prog_name="kmedist", standalone_mode=False)
    except KeyboardInterrupt:
        return INTERRUPTED
    except typer.Abort as abort:
        # Typer takes any EOFError, as from a file that was cut off, for the user's Ctrl-D.
        if isinstance(abort.__context__, EOFError):
            raise abort.__context__ from None
        return INTERRUPTED
    except Exception as error:
        # Typer exports no base class for usage errors in all the versions that are supported.
        if not hasattr(error, "format_message"):
            raise
        message = error.format_message()
        if "extra argument" in message:
            message += " Put a glob in quotes, or name the folder."
        print_error("usage", f"{message} See --help.", "--json" in arguments, [])
        return USER_ERROR
