from dataclasses import replace
from typing import Annotated, Any

from kmedist.cli.command import Result
from kmedist.cli.descriptions import describe
from kmedist.cli.inputs import open_examples
from kmedist.cli.options import Comparing, Data, Like, Overwrite, Reading, column, flag
from kmedist.cli.outputs import check_table_output, write_table
from kmedist.cli.report_flag import Report, check_report, write_report
from kmedist.errors import OptionError

_TABLES = (".csv", ".tsv", ".parquet")
_FLAGS = {"max_mmd": "--max-mmd", "equal_weights": "--equal-weights", "fidelity": "--no-fidelity"}


def squash(
    data: Data,
    output: Annotated[
        str,
        flag("A store; or, for rows, also a table.", "-o", "--output", metavar="STORE|CSV|PARQUET"),
    ],
    reading: Reading,
    comparing: Comparing,
    size: Annotated[
        int | None, flag("The rows, the points in each bag, or the Gaussians to keep.", metavar="N")
    ] = None,
    max_mmd: Annotated[
        float | None, flag("In place of a size, the MMD to reach.", metavar="MMD")
    ] = None,
    strata: Annotated[
        str | None, column("Keep the weight of each of this column's values exactly.")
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
    """Squash a table to a few weighted rows; bags to a few points each; or, with --label, a table to Gaussians."""
    import inspect

    import kmedist as km
    from kmedist.store.generation import open_store
    from kmedist.store.location import Location

    check_report(report, overwrite)
    if is_table := output.lower().endswith(_TABLES):
        check_table_output(output, overwrite)
    earlier = like and km.load(like)
    job: Any
    if merge or (
        Location.of(data).is_store() and open_store(data, check_chunks=False).kind == "coreset"
    ):
        if reading != Reading():
            raise OptionError(
                "Coresets are stores, so the flags for reading files do not apply. Leave them out."
            )
        job, source = km.merge_coresets, [km.load(each) for each in (data, *(merge or ()))]
    else:
        if strata is not None and strata not in (reading.label, reading.group):
            reading = replace(reading, keep=[*(reading.keep or ()), strata])
        source = open_examples(
            data, reading, earlier, whole=not reading.label or strata is not None
        )
        is_supervised = reading.label and strata is None
        job = (
            km.squash_bags
            if isinstance(source, km.Bags)
            else km.squash_supervised
            if is_supervised
            else km.squash_rows
        )
    if is_table and job not in (km.squash_rows, km.merge_coresets):
        raise OptionError(
            "Squashed bags and Gaussians go to a store. Give a path such as squashed.zarr."
        )
    defaults = {"kernel": "auto", "dtype": "float32", "equal_weights": False, "fidelity": True}
    asked = {
        "max_mmd": max_mmd,
        "strata": strata,
        "task": task,
        "like": earlier,
        "equal_weights": equal_weights,
    }
    asked |= {"kernel": comparing.chosen_kernel(), "dtype": comparing.dtype, "fidelity": fidelity}
    asked = {
        name: value
        for name, value in asked.items()
        if value is not None and value != defaults.get(name)
    }
    for name in asked.keys() - inspect.signature(job).parameters.keys():
        raise OptionError(
            f"{_FLAGS.get(name, f'--{name}')} does not apply to {job.__name__}. Leave it out."
        )
    stored = {} if is_table else {"store": output, "overwrite": overwrite}
    squashed = job(source, size=size, random_state=comparing.seed, **asked, **stored)
    if is_table:
        write_table(squashed.to_frame(), output)
    described = describe(squashed, output)
    if report is not None:
        from kmedist.report.data_pages import squashed_page

        described.fields.update(
            write_report(
                squashed_page(squashed, None if job is km.merge_coresets else source), report
            )
        )
    return described
