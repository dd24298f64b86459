"""`kmedist squash`: a small weighted summary of a table or of bags."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from kmedist.cli.options import (
    Data,
    KernelFlags,
    Like,
    Overwrite,
    Report,
    column_flag,
    flag,
    flag_of,
    load_like,
)
from kmedist.cli.outputs import Result, check_report, describe, write_report
from kmedist.cli.tables import TABLE_SUFFIXES, check_table_output, write_table
from kmedist.errors import OptionError
from kmedist.read.options import ReadOptions

if TYPE_CHECKING:
    from kmedist.data import Collection
    from kmedist.data.coreset import Coreset
    from kmedist.data.table import Table

# The values that flags have when they are left out, if not None.
_DEFAULTS = {"kernel": "auto", "dtype": "float32", "equal_weights": False, "fidelity": True}


def squash(
    data: Data,
    output: Annotated[
        str,
        flag("A store; or, for rows, also a table.", "-o", "--output", metavar="STORE|CSV|PARQUET"),
    ],
    reading: ReadOptions,
    kernel_flags: KernelFlags,
    size: Annotated[
        int | None, flag("The rows, the points in each bag, or the Gaussians to keep.", metavar="N")
    ] = None,
    max_mmd: Annotated[
        float | None, flag("In place of a size, the MMD to reach.", metavar="MMD")
    ] = None,
    strata: Annotated[
        str | None, column_flag("Keep the weight of each of this column's values exactly.")
    ] = None,
    equal_weights: Annotated[
        bool, flag("Give all the rows one weight.", "--equal-weights")
    ] = False,
    task: Annotated[
        str | None, flag("With --label: classification or regression.", metavar="NAME")
    ] = None,
    like: Like = None,
    merge: Annotated[
        list[str] | None, flag("DATA is a coreset: merge this one with it.", metavar="STORE")
    ] = None,
    fidelity: Annotated[bool, flag("Measure the result, which takes one more pass.")] = True,
    report: Report = None,
    overwrite: Overwrite = False,
) -> Result:
    """Squash a table to a few weighted rows; bags to a few points each; or, with --label, a table
    to Gaussians.
    """
    import kmedist as km

    check_report(report, overwrite)
    writes_table = output.lower().endswith(TABLE_SUFFIXES)
    if writes_table:
        check_table_output(output, overwrite)
    earlier = load_like(like)
    job, source = _job_and_source(data, merge or [], reading, strata, earlier)
    if writes_table and job not in (km.squash_rows, km.merge_coresets):
        raise OptionError(
            "Squashed bags and Gaussians go to a store. Give a path such as squashed.zarr."
        )
    options = {
        "max_mmd": max_mmd,
        "strata": strata,
        "task": task,
        "like": earlier,
        "equal_weights": equal_weights,
        "kernel": kernel_flags.chosen_kernel(),
        "dtype": kernel_flags.dtype,
        "fidelity": fidelity,
    }
    arguments = _arguments_for(job, options)
    if not writes_table:
        arguments |= {"store": output, "overwrite": overwrite}
    squashed = job(source, size=size, random_state=kernel_flags.seed, **arguments)
    if writes_table:
        write_table(squashed.to_frame(), output)
    fields, text, _ = describe(squashed, output)
    if report is not None:
        from kmedist.report.data_pages import squashed_page

        page = squashed_page(squashed, None if isinstance(source, list) else source)
        fields |= write_report(page, report)
    return Result(fields, text)


def _job_and_source(
    data: str, merged: list[str], reading: ReadOptions, strata: str | None, like: object
) -> "tuple[Callable[..., Any], Collection | Table | list[Coreset]]":
    """Open the data, and choose the library's function that squashes data of its kind."""
    import kmedist as km
    from kmedist.read.open import open_data
    from kmedist.read.stored import stored_kind

    if merged or stored_kind(data) == km.Coreset.kind:
        if reading.given():
            raise OptionError(
                "Coresets are stores, so the flags for reading files do not apply. Leave them out."
            )
        return km.merge_coresets, [km.load(path) for path in (data, *merged)]
    if strata is not None and strata not in (*(reading.label or ()), reading.group):
        reading = replace(reading, keep=[*(reading.keep or ()), strata])
    is_supervised = bool(reading.label) and strata is None
    source = open_data(data, reading, like, every_column=not is_supervised)
    if isinstance(source, km.Bags):
        return km.squash_bags, source
    if is_supervised:
        return km.squash_supervised, source
    return km.squash_rows, source


def _arguments_for(job: Callable[..., Any], options: dict[str, Any]) -> dict[str, Any]:
    """Give the options that differ from their defaults, and refuse any that the job lacks."""
    accepted = inspect.signature(job).parameters
    arguments = {}
    for name, value in options.items():
        if value is None or value == _DEFAULTS.get(name):
            continue
        if name not in accepted:
            spelling = flag_of("no_fidelity" if name == "fidelity" else name)
            raise OptionError(f"{spelling} does not apply to {job.__name__}. Leave it out.")
        arguments[name] = value
    return arguments
