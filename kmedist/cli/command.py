"""What surrounds every command: shared flags, the cluster, warnings, errors and exit statuses."""

import dataclasses
import inspect
import json
import logging
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, get_type_hints

import typer

from kmedist.cli.console import TRY_AGAIN, USER_ERROR, as_kmedist_error, print_note, print_result
from kmedist.cli.options import Running
from kmedist.cli.overlap import protect_inputs
from kmedist.cli.report_flag import concerns
from kmedist.errors import KmedistWarning, recording_warnings


class Result(NamedTuple):
    """What a command found, for programs and for people."""

    fields: dict[str, Any]
    text: str


def as_command(function: Callable[..., Result]) -> Callable[..., None]:
    """Give a command the flags of ``Running``, and a flag for each field of its dataclass arguments."""
    own = inspect.signature(function).parameters
    groups: dict[str, Any] = {
        name: each.annotation
        for name, each in own.items()
        if dataclasses.is_dataclass(each.annotation)
    }
    groups["running"] = Running
    keyword = inspect.Parameter.KEYWORD_ONLY
    parameters = [each.replace(kind=keyword) for name, each in own.items() if name not in groups]
    for group in groups.values():
        hints = get_type_hints(group, include_extras=True)
        for field in dataclasses.fields(group):
            parameters.append(
                inspect.Parameter(
                    field.name, keyword, default=field.default, annotation=hints[field.name]
                )
            )

    def command(**values: Any) -> None:
        arguments = dict(values)
        for name, group in groups.items():
            values[name] = group(
                **{field.name: values.pop(field.name) for field in dataclasses.fields(group)}
            )
        running = values["running"] if "running" in own else values.pop("running")

        def job() -> Result:
            protect_inputs(arguments)
            return function(**values)

        raise typer.Exit(_run(job, running))

    command.__name__, command.__doc__ = function.__name__, function.__doc__
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {each.name: each.annotation for each in parameters}
    return command


def _run(job: Callable[[], Result], running: Running) -> int:
    from kmedist.cli.progress import showing_progress

    with _reporting() as (warned, inputs):
        try:
            with ExitStack() as stack:
                stack.enter_context(showing_progress())
                concerns.set(stack.enter_context(recording_warnings()))
                if running.wants_cluster:
                    stack.enter_context(running.connected())
                result = planned(job) if running.dry_run else job()
        except Exception as error:
            failure = as_kmedist_error(error)
            if failure is None:
                raise
            fail(failure.code, str(failure), running.json, warned)
            return TRY_AGAIN if failure.retryable else USER_ERROR
    fields = result.fields | ({"inputs": inputs} if inputs else {}) | {"warnings": warned}
    print_result(json.dumps(fields) if running.json else result.text)
    return 0


def planned(job: Callable[[], Result]) -> Result:
    from dask.utils import format_bytes, format_time

    from kmedist.cluster.dry_run import Plan, rehearsal
    from kmedist.cluster.planning import Resources

    threads, began = Resources.current().threads, time.perf_counter()
    try:
        with rehearsal():
            job()
    except Plan as plan:
        fields = dataclasses.asdict(plan) | {"n_threads": threads}
        fields["seconds"] = fields.pop("began") - began + plan.seconds / min(threads, plan.n_tasks)
    else:
        return Result({"plan": None}, "This job has no long stage. Nothing was written.")
    text = (
        f"stage            {fields['stage']}\ntasks            {fields['n_tasks']:,}\n"
        f"memory per task  up to {format_bytes(fields['task_bytes'])}\n"
        f"output           {format_bytes(fields['output_bytes'])}\n"
        f"time             about {format_time(fields['seconds'])} on {threads} thread(s) like this machine's\n"
        "Any later stage, such as the solver, comes on top. Nothing was written."
    )
    return Result({"plan": fields}, text)


def fail(code: str, message: str, as_json: bool, warned: list[dict[str, str]]) -> int:
    print_note(f"Error: {message}")
    if as_json:
        print_result(json.dumps({"error": {"code": code, "message": message}, "warnings": warned}))
    return USER_ERROR


class _Notes(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.inputs: list[dict[str, Any]] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.inputs += [record.summary] if hasattr(record, "summary") else []
        print_note(record.getMessage())


@contextmanager
def _reporting() -> Iterator[tuple[list[dict[str, str]], list[dict[str, Any]]]]:
    """Show the library's notes and warnings on stderr, each warning once, and collect warnings and inputs."""
    warned: list[dict[str, str]] = []

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        entry = {"code": getattr(message, "code", "other"), "message": str(message)}
        if entry not in warned:
            warned.append(entry)
            print_note(f"Warning: {message}")

    log, notes = logging.getLogger("kmedist"), _Notes()
    level = log.level
    log.addHandler(notes)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", KmedistWarning)
            warnings.showwarning = show
            yield warned, notes.inputs
    finally:
        log.removeHandler(notes)
        log.setLevel(level)
