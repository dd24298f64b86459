"""What surrounds every command: shared flags, the cluster, warnings, errors and exit statuses."""

import dataclasses
import inspect
import json
import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Annotated, Any, NewType, get_origin, get_type_hints

import typer

from kmedist import context
from kmedist.cli.connection import connect_to_cluster, wants_cluster
from kmedist.cli.console import as_kmedist_error, exit_status, print_note, print_result
from kmedist.cli.dry_run import planned
from kmedist.cli.options import Running
from kmedist.cli.outputs import Result
from kmedist.cli.overlap import protect_inputs
from kmedist.errors import KmedistWarning, recording_warnings

# The names of the parameters whose flags were on the command line, even at their default values.
GivenFlags = NewType("GivenFlags", frozenset[str])


def flag_of(name: str) -> str:
    """Spell a parameter's name as its flag."""
    return "-C" if name == "c" else f"--{name.replace('_', '-')}"


def as_command(function: Callable[..., Result]) -> Callable[..., None]:
    """Make a Typer command of a function that gives a ``Result``.

    A parameter whose type is a dataclass, such as ``Reading``, is a group: it becomes a flag for
    each field. Every command gets the group ``Running``, whether or not its function takes it.
    A parameter called ``given`` is no flag, and receives the ``GivenFlags``.
    """
    parameters = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        name: parameter.annotation
        for name, parameter in parameters.items()
        if dataclasses.is_dataclass(parameter.annotation)
    }
    groups["running"] = Running

    def command(invocation: typer.Context, **values: Any) -> None:
        arguments = values | {name: _fill_group(group, values) for name, group in groups.items()}
        arguments["given"] = _given_flags(invocation)

        def job() -> Result:
            protect_inputs(values)
            return function(**{name: arguments[name] for name in parameters})

        raise typer.Exit(_run(job, arguments["running"]))

    flags = [
        inspect.Parameter("invocation", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    ]
    flags += [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        if name not in groups and name != "given"
    ]
    for group in groups.values():
        flags += _flags_of(group)
    command.__name__ = function.__name__
    command.__doc__ = function.__doc__
    command.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    command.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return command


def _given_flags(invocation: typer.Context) -> GivenFlags:
    sources = {name: invocation.get_parameter_source(name) for name in invocation.params}
    given = [name for name, source in sources.items() if source and source.name == "COMMANDLINE"]
    return GivenFlags(frozenset(given))


def _flags_of(group: type) -> list[inspect.Parameter]:
    """A keyword parameter for each field of a group that is annotated as a flag."""
    annotations = get_type_hints(group, include_extras=True)
    return [
        inspect.Parameter(
            field.name,
            inspect.Parameter.KEYWORD_ONLY,
            default=field.default,
            annotation=annotations[field.name],
        )
        for field in dataclasses.fields(group)
        if get_origin(annotations[field.name]) is Annotated
    ]


def _fill_group(group: type, values: dict[str, Any]) -> Any:
    """An instance of a group, from the values of all a command's flags."""
    names = [field.name for field in dataclasses.fields(group)]
    return group(**{name: values[name] for name in names if name in values})


def _run(job: Callable[[], Result], running: Running) -> int:
    """Run a command's job, print its result or its error, and give the exit status."""
    from kmedist.cli.progress import showing_progress

    inputs: list[dict[str, Any]] = []
    with _showing_notes(), _showing_warnings() as warned:
        try:
            with (
                context.using(input_summaries=inputs),
                showing_progress(),
                recording_warnings(),
                connect_to_cluster(running) if wants_cluster(running) else nullcontext(),
            ):
                result = planned(job) if running.dry_run else job()
        except Exception as error:
            failure = as_kmedist_error(error)
            if failure is None:
                raise
            print_error(failure.code, str(failure), running.json, warned)
            return exit_status(failure)
    fields = dict(result.fields)
    if inputs:
        fields["inputs"] = inputs
    fields["warnings"] = warned
    print_result(json.dumps(fields) if running.json else result.text)
    return 0


def print_error(code: str, message: str, as_json: bool, warned: list[dict[str, str]]) -> None:
    """Print an error to stderr; and for --json to stdout too, with the warnings so far."""
    print_note(f"Error: {message}")
    if as_json:
        print_result(json.dumps({"error": {"code": code, "message": message}, "warnings": warned}))


class _NotePrinter(logging.Handler):
    """Prints log records to stderr, and carries on if it cannot."""

    def emit(self, record: logging.LogRecord) -> None:
        print_note(record.getMessage())


@contextmanager
def _showing_notes() -> Iterator[None]:
    """Show what the library logs on stderr."""
    log = logging.getLogger("kmedist")
    printer = _NotePrinter()
    earlier_level = log.level
    log.addHandler(printer)
    log.setLevel(logging.INFO)
    try:
        yield
    finally:
        log.removeHandler(printer)
        log.setLevel(earlier_level)


@contextmanager
def _showing_warnings() -> Iterator[list[dict[str, str]]]:
    """Show each warning once on stderr, other libraries' too, and list them as --json does."""
    warned: list[dict[str, str]] = []

    def show(message: Warning | str, *_where: object, **_output: object) -> None:
        entry = {"code": getattr(message, "code", "other"), "message": str(message)}
        if entry not in warned:
            warned.append(entry)
            print_note(f"Warning: {message}")

    with warnings.catch_warnings():
        warnings.simplefilter("always", KmedistWarning)
        warnings.showwarning = show
        yield warned
