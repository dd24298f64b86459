"""`kmedist compare`: whether and where two samples differ, or the distances between bags."""

from collections.abc import Iterable
from dataclasses import fields
from typing import TYPE_CHECKING, Annotated, Any

from kmedist.cli.console import DRIFT
from kmedist.cli.options import (
    Data,
    Embedding,
    GivenFlags,
    Like,
    Other,
    Overwrite,
    Repeated,
    Report,
    Running,
    flag,
    flag_of,
    listed_names,
    load_like,
)
from kmedist.cli.outputs import Result, check_report, differences_result
from kmedist.cli.tables import as_printed_csv, check_table_output, write_table
from kmedist.errors import OptionError
from kmedist.read.options import ReadOptions

if TYPE_CHECKING:
    import numpy as np

_FOR_THE_TEST = ("details", "covariates", "report", "n_permutations", "fail_on_drift")
_FOR_DISTANCES = ("like", *(field.name for field in fields(Embedding) if field.name != "seed"))


def compare(
    data: Data,
    reading: ReadOptions,
    embedding: Embedding,
    running: Running,
    given: GivenFlags,
    other: Other = None,
    other_tables: Annotated[
        Repeated,
        flag("One of several tables, in place of OTHER.", "--other-table", metavar="NAME=PATH"),
    ] = None,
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
    n_permutations: Annotated[int, flag("The number of permutations.", metavar="N")] = 999,
    fail_on_drift: Annotated[
        bool, flag(f"Exit with status {DRIFT} if the test finds a difference.", "--fail-on-drift")
    ] = False,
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
    flags for kernels and features apply to distances only. With --time, the numbers of rows are
    tested too, and --cutoff A,B gives each side its own end.
    """
    import kmedist as km
    from kmedist.comparison.multiple_testing import ALPHA
    from kmedist.read.open import open_pair, open_sides
    from kmedist.read.stored import stored_kind

    check_table_output(output, overwrite)
    check_report(report, overwrite)
    test_flags = _flags_among(_FOR_THE_TEST, given)
    if distances and test_flags:
        raise OptionError(f"--distances runs no test. Leave it out, or leave out {test_flags}.")
    kernel_flags = _flags_among(_FOR_DISTANCES, given)
    if output is not None and not test_flags:
        # With a kernel, or without points, there are no regions that the file could be meant for.
        lacks_points = km.Embeddings.kind in (stored_kind(data), stored_kind(other))
        distances = distances or bool(kernel_flags) or lacks_points
    may_lack_sides = other is None and reading.label is None and not test_flags
    if distances or may_lack_sides:
        earlier = load_like(like)
        first, second = open_pair(data, other, reading, earlier, keep_categories=True)
        if distances or first.labels is None:
            arguments = embedding.gram_arguments(earlier, first, second)
            values = km.mmd(first, second, **arguments, like=earlier)
            column_ids = first.ids if second is None else second.ids
            return _distances_result(values, first.ids, column_ids, output, running.json)
    if kernel_flags:
        raise OptionError(
            f"The test searches all scales by itself. Leave out {kernel_flags}, or ask for "
            "--distances. The test under one kernel is kmedist.two_sample_test, in Python."
        )
    names = listed_names(covariates)
    sides = open_sides(data, other, names, reading)
    found = km.compare(
        *sides, covariates=names, n_permutations=n_permutations, random_state=embedding.seed
    )
    result = differences_result(found, details, output, report)
    return result._replace(status=DRIFT) if fail_on_drift and found.pvalue <= ALPHA else result


def _flags_among(names: Iterable[str], given: GivenFlags) -> str:
    """List those of the named flags that were given."""
    return ", ".join(flag_of(name) for name in names if name in given)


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
