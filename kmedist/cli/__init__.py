"""The ``kmedist`` command. Each command parses, calls the library and prints.

Commands import the library inside their bodies, so that ``--help`` is quick.
"""

import atexit
import gc
import shlex
import sys
from collections.abc import Sequence
from typing import Annotated, Protocol, runtime_checkable

import typer

from kmedist import __version__, context
from kmedist.cli.commands.comparing import compare
from kmedist.cli.commands.conditional import conditional
from kmedist.cli.commands.demo import demo
from kmedist.cli.commands.doctor import doctor
from kmedist.cli.commands.fitting import evaluate, fit
from kmedist.cli.commands.predicting import explain, predict
from kmedist.cli.commands.reporting import report
from kmedist.cli.commands.squashing import squash
from kmedist.cli.commands.storing import embed, gram, info, ingest
from kmedist.cli.console import INTERRUPTED, USER_ERROR, print_error, print_result, run_program
from kmedist.cli.running import as_command

# In the order of --help.
_COMMANDS = (
    demo,
    ingest,
    info,
    embed,
    gram,
    fit,
    evaluate,
    predict,
    explain,
    compare,
    conditional,
    squash,
    report,
    doctor,
)

_COLLECTIONS_BEFORE_A_FULL_ONE = 100

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _function in _COMMANDS:
    app.command()(as_command(_function))


@runtime_checkable
class _UsageError(Protocol):
    """A mistake on the command line. Not every supported version of Typer exports its class."""

    def format_message(self) -> str: ...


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
    if arguments is None:
        _spare_the_collector()
    words = list(sys.argv[1:] if arguments is None else arguments)
    with context.using(command_line=shlex.join(["kmedist", *words])):
        run_program(lambda: _dispatch(words))


def _spare_the_collector() -> None:
    """Keep Python from searching the libraries' objects for garbage, again and again.

    Importing them would set off several full collections, and exiting would set off more.
    Young objects are collected as often as ever.
    """
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, _COLLECTIONS_BEFORE_A_FULL_ONE)
    atexit.register(gc.freeze)


def _dispatch(arguments: list[str]) -> int | None:
    """Let Typer parse the arguments and run their command, and give the exit status."""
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
        if not isinstance(error, _UsageError):
            raise
        message = error.format_message()
        if "extra argument" in message:
            message += " Put a glob in quotes, or name the folder."
        print_error("usage", f"{message} See --help.", "--json" in arguments, [])
        return USER_ERROR
