"""The ``kmedist`` command. Each command parses, calls the library and prints.

Commands import the library inside their bodies, so that ``--help`` is quick.
"""

import shlex
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from kmedist import __version__
from kmedist.cli import (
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
from kmedist.cli.command import as_command, fail
from kmedist.cli.console import print_result, run_program
from kmedist.cli.report_flag import command_line

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for _function in (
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
):
    app.command()(as_command(_function))


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    """Learn from distributions: examples that are sets of points. Start with `kmedist demo`."""
    if version or context.invoked_subcommand is None:
        print_result(f"kmedist {__version__}" if version else context.get_help())
        raise typer.Exit


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    command_line.set(shlex.join(["kmedist", *arguments]))
    run_program(lambda: _dispatch(arguments))


def _dispatch(arguments: list[str]) -> int | None:
    try:
        return app(arguments, prog_name="kmedist", standalone_mode=False)
    except (typer.Abort, KeyboardInterrupt):
        return 130
    except Exception as error:
        # Typer exports no base class for usage errors in all the versions that are supported.
        if not hasattr(error, "format_message"):
            raise
        hint = " Put a glob in quotes, or name the folder." * (
            "extra argument" in error.format_message()
        )
        return fail(
            "usage", f"{error.format_message()}{hint} See --help.", "--json" in arguments, []
        )
