"""Running a command: its shared flags, the cluster, the guard on its inputs, and --dry-run."""

import dataclasses
import inspect
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Annotated, Any, get_args, get_origin, get_type_hints

import typer

from kmedist import context
from kmedist.cli.console import (
    as_kmedist_error,
    exit_status,
    print_error,
    print_result,
    showing_notes,
    showing_progress,
    showing_warnings,
)
from kmedist.cli.options import Data, GivenFlags, Running, Tables, data_or_tables, reading_flags
from kmedist.cli.outputs import Result
from kmedist.errors import KmedistError, recording_warnings, withholding_warnings
from kmedist.read.options import ReadOptions

# The names of all the commands' parameters that hold paths.
OUTPUTS = ("output", "report", "by_column", "save")
INPUTS = (
    *("source", "model", "data", "other", "like", "test", "merge", "pairs", "label_table"),
    *("confirm", "scheduler", "tls_ca_file", "tls_cert", "tls_key"),
)


def as_command(function: Callable[..., Result]) -> Callable[..., None]:
    """Make a Typer command of a function that gives a ``Result``.

    A parameter whose type is a dataclass, such as ``Embedding``, is a group: it becomes a flag for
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
    takes_tables = "data" in parameters and parameters["data"].annotation == Data

    def command(invocation: typer.Context, **values: Any) -> None:
        def job() -> Result:
            if takes_tables:
                values["data"] = data_or_tables(values["data"], values["tables"])
            if values.get("other_tables"):
                values["other"] = data_or_tables(values["other"], values["other_tables"])
            protect_inputs(values)
            filled = {name: _fill_group(group, values) for name, group in groups.items()}
            arguments = values | filled | {"given": _given_flags(invocation)}
            return function(**{name: arguments[name] for name in parameters})

        raise typer.Exit(_run(job, _fill_group(Running, values)))

    flags = [
        inspect.Parameter("invocation", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    ]
    flags += [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for name, parameter in parameters.items()
        if name not in groups and name != "given"
    ]
    if takes_tables:
        optional = Annotated[str | None, *get_args(Data)[1:]]
        flags = [
            flag.replace(default=None, annotation=optional) if flag.name == "data" else flag
            for flag in flags
        ]
        flags.append(inspect.Parameter("tables", flags[0].kind, default=None, annotation=Tables))
    for group in groups.values():
        flags += reading_flags() if group is ReadOptions else _flags_of(group)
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
    """Make a keyword parameter for each field of a group that is annotated as a flag."""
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
    """Make an instance of a group from the values of all a command's flags."""
    names = [field.name for field in dataclasses.fields(group)]
    # Some versions of Typer give an empty list for a repeatable flag that was left out.
    return group(**{name: values[name] for name in names if values.get(name) not in (None, [])})


def _run(job: Callable[[], Result], running: Running) -> int:
    """Run a command's job, print its result or its error, and give the exit status."""
    inputs: list[dict[str, Any]] = []
    with showing_notes(), showing_warnings() as warned:
        try:
            with (
                context.using(input_summaries=inputs),
                showing_progress(),
                recording_warnings(),
                _connect(running) if wants_cluster(running) else nullcontext(),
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
    return result.status


def wants_cluster(running: Running) -> bool:
    """Say whether a flag, or Dask's own configuration, asks for a cluster."""
    import dask

    if any(value is not None for value in (running.scheduler, running.workers, running.memory)):
        return True
    return bool(_tls_files(running)) or bool(dask.config.get("scheduler-address", None))


def _connect(running: Running) -> AbstractContextManager[object]:
    """Join or start the cluster, for the length of a ``with`` block."""
    from distributed import Security

    from kmedist import connect

    # Dask logs tracebacks when it loses its scheduler, which the command's own message covers.
    for name in ("distributed", "distributed.client", "tornado.application", "asyncio"):
        logging.getLogger(name).setLevel(logging.CRITICAL)
    files = _tls_files(running)
    security = Security(require_encryption=True, **files) if files else None
    return connect(
        running.scheduler, workers=running.workers, memory=running.memory, security=security
    )


def _tls_files(running: Running) -> dict[str, str]:
    """Give the TLS flags that were given, by their names in Dask's ``Security``."""
    files = {
        "tls_ca_file": running.tls_ca_file,
        "tls_client_cert": running.tls_cert,
        "tls_client_key": running.tls_key,
    }
    return {name: path for name, path in files.items() if path is not None}


def planned(job: Callable[[], object]) -> Result:
    """Run a job as far as its first long stage, and describe what that stage would take."""
    from dask.utils import format_bytes, format_time

    from kmedist.compute.dry_run import plan_job
    from kmedist.compute.planning import Resources

    plan = plan_job(job, Resources.current().threads)
    if plan is None:
        return Result({"plan": None}, "This job has no long stage. Nothing was written.")
    duration = format_time(plan.seconds)
    lines = [
        f"stage            {plan.stage}",
        f"tasks            {plan.n_tasks:,}",
        f"memory per task  up to {format_bytes(plan.task_bytes)}",
        f"output           {format_bytes(plan.output_bytes)}",
        f"time             about {duration} on {plan.n_threads} thread(s) like this machine's",
        "Any later stage, such as the solver, comes on top. Nothing was written.",
    ]
    return Result({"plan": dataclasses.asdict(plan)}, "\n".join(lines))


def protect_inputs(arguments: Mapping[str, Any]) -> None:
    """Refuse, before any work, an output that would replace an input.

    ``arguments`` are a command's, by name. The library knows only of the data that a job reads,
    and not of inputs such as a scheduler's file.
    """
    from kmedist.store.location import Location
    from kmedist.store.output_files import refuse_overlap

    for _, output in _paths(arguments, OUTPUTS):
        location = Location.from_path(output)
        # What does not exist yet is no file of a folder, and listing a folder may be slow.
        expand = location.exists()
        for name, path in _paths(arguments, INPUTS):
            is_appended_to = name == "like" and arguments.get("append")
            is_address = name == "scheduler" and "://" in path
            if not is_appended_to and not is_address:
                refuse_overlap(location.url, _files_and_stores(path, expand))


def _paths(arguments: Mapping[str, Any], names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Yield each path that one of the named arguments holds, after that argument's name."""
    for name in names:
        value = arguments.get(name) or []
        if isinstance(value, dict):
            value = list(value.values())
        paths = [value] if isinstance(value, str) else value
        for path in paths:
            yield name, path


def _files_and_stores(path: str, expand: bool) -> Iterator[str]:
    """Yield the URL of the store at a path; or else, with ``expand``, those of its files."""
    from kmedist.read.listing import list_files
    from kmedist.store.location import Location

    try:
        location = Location.from_path(path)
        if location.is_store():
            yield location.url
        elif expand:
            with withholding_warnings():
                files, _ = list_files(path)
            yield from (file.url for file in files)
    except KmedistError as error:
        # The command itself says what is wrong with an input, where it reads it.
        if error.retryable:
            raise
