"""`kmedist compare`: whether and where two samples differ, or the distances between bags."""

from collections.abc import Iterable
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from kmedist.cli.command import GivenFlags, flag_of
from kmedist.cli.differences import find_differences
from kmedist.cli.inputs import load_like, open_both
from kmedist.cli.kernel_arguments import gram_arguments
from kmedist.cli.options import (
    Data,
    Embedding,
    Like,
    Other,
    Overwrite,
    Reading,
    Repeated,
    Report,
    Running,
    flag,
    listed_names,
)
from kmedist.cli.outputs import Result, check_report, differences_result
from kmedist.cli.tables import as_printed_csv, check_table_output, write_table
from kmedist.errors import OptionError

if TYPE_CHECKING:
    import numpy as np

_FOR_THE_TEST = ("details", "covariates", "report", "n_permutations")
_FOR_DISTANCES = ("like", *(field.name for field in fields(Embedding) if field.name != "seed"))
_KERNEL_TEST = "The test under one kernel is kmedist.two_sample_test, in Python."


def compare(
    data: Data,
    reading: Reading,
    embedding: Embedding,
    running: Running,
    given: GivenFlags,
    other: Other = None,
    like: Like = None,
    distances: Annotated[
        bool, flag("Give the MMD between all pairs of bags, not a test.", "--distances")
    ] = False,
    details: Annotated[
        bool, flag("List every column, and not only those that differ most.", "--details")
    ] = False,
    covariates: Annotated[
        Repeated, flag("Adjust for these columns, or size.", metavar="A,B")
    ] = None,
    report: Report = None,
    # It belongs to two_sample_test, and is known here so that the refusal can say so.
    method: Annotated[str | None, Option(hidden=True)] = None,
    n_permutations: Annotated[int, flag("The number of permutations.", metavar="N")] = 999,
    output: Annotated[
        str | None,
        flag(
            "Write each point's region here, or the distances.",
            "-o",
            "--output",
            metavar="CSV|PARQUET",
        ),
    ] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Test whether two samples differ and where, or measure the MMD between bags.

    Two files are compared row by row, or bag by bag with --bag. One file is split by a --label,
    which may have several classes or be a number; without a label, it gives the distances. The
    flags for kernels and features apply to distances only.
    """
    import kmedist as km

    check_table_output(output, overwrite)
    check_report(report, overwrite)
    if method is not None:
        raise OptionError(f"compare has one test, so leave out --method. {_KERNEL_TEST}")
    test_flags = _flags_among(_FOR_THE_TEST, given)
    if distances and test_flags:
        raise OptionError(f"--distances runs no test. Leave it out, or leave out {test_flags}.")
    kernel_flags = _flags_among(_FOR_DISTANCES, given)
    if output is not None and not test_flags:
        # With a kernel, or without points, there are no regions that the file could be meant for.
        distances = distances or bool(kernel_flags) or _lacks_points(data) or _lacks_points(other)
    may_lack_sides = other is None and reading.label is None and not test_flags
    if distances or may_lack_sides:
        earlier = load_like(like)
        first, second = open_both(data, other, reading, earlier, as_samples=True)
        if distances or first.labels is None:
            arguments = gram_arguments(embedding, earlier, first, second)
            values = km.mmd(first, second, **arguments, like=earlier)
            column_ids = first.ids if second is None else second.ids
            return _distances_result(values, first.ids, column_ids, output, running.json)
    if kernel_flags:
        raise OptionError(
            f"The test searches all scales by itself. Leave out {kernel_flags}, or ask for "
            f"--distances. {_KERNEL_TEST}"
        )
    found = find_differences(
        data, other, reading, listed_names(covariates), n_permutations, embedding.seed
    )
    return differences_result(found, details, output, report)


def _flags_among(names: Iterable[str], given: GivenFlags) -> str:
    """List those of the named flags that were given."""
    return ", ".join(flag_of(name) for name in names if name in given)


def _lacks_points(source: str | None) -> bool:
    """Say whether an input is a store of embeddings."""
    import kmedist as km
    from kmedist.store.location import Location

    if source is None or not Location.from_path(source).is_store():
        return False
    return isinstance(km.load(source), km.Embeddings)


def _distances_result(
    values: "np.ndarray",
    ids: "np.ndarray",
    column_ids: "np.ndarray",
    output: str | None,
    as_json: bool,
) -> Result:
    """Write a matrix of distances to ``output``, or else give it as JSON or as CSV."""
    import pandas as pd

    facts: dict[str, Any] = {"shape": list(values.shape)}
    if output is None and as_json:
        facts |= {"ids": ids.tolist(), "column_ids": column_ids.tolist(), "mmd": values.tolist()}
        return Result(facts, "")
    table = pd.DataFrame(values, columns=column_ids.astype(str))
    # A bag may itself be called "id".
    table.insert(0, "" if "id" in table else "id", ids)
    if output is None:
        return Result(facts, as_printed_csv(table))
    write_table(table, output)
    facts["path"] = output
    return Result(facts, f"Wrote {len(ids):,} × {len(column_ids):,} distances to {output}")
