"""`kmedist compare`: whether and where two samples differ, or the distances between bags."""

from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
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
from kmedist.cli.outputs import Result, check_report, write_report
from kmedist.cli.tables import as_printed_csv, check_table_output, resuming, write_table
from kmedist.errors import OptionError, listing
from kmedist.read.options import ReadOptions

if TYPE_CHECKING:
    import numpy as np

    from kmedist.comparison.confirmation import Confirmation
    from kmedist.comparison.differences import Differences
    from kmedist.data import Collection
    from kmedist.data.table import Table

_FOR_THE_SEARCH = ("details", "within", "order", "save", "fail_on_drift")
_FOR_THE_TEST = (*_FOR_THE_SEARCH, "confirm", "covariates", "report", "n_permutations")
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
    within: Annotated[
        str | None,
        flag("Also test each column within each category of this one.", metavar="COLUMN"),
    ] = None,
    order: Annotated[
        str | None, flag("Test for a trend along these labels, lowest first.", metavar="A,B,C")
    ] = None,
    save: Annotated[
        str | None, flag("Store the findings here, without any rows.", metavar="STORE")
    ] = None,
    confirm: Annotated[
        str | None,
        flag("Test the findings in this store on DATA, in place of a search.", metavar="STORE"),
    ] = None,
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
    which may have several classes, be a number, or be a time with an --event; without a label, it
    gives the distances. The flags for kernels and features apply to distances only. With --time,
    the numbers of rows are tested too, and --cutoff A,B gives each side its own end.
    """
    import kmedist as km
    from kmedist.comparison.multiple_testing import ALPHA
    from kmedist.comparison.sides import keeping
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
    sources = [data] if other is None else [data, other]
    settings: dict[str, Any] = {"n_permutations": n_permutations, "random_state": embedding.seed}
    if confirm is not None:
        if search_flags := _flags_among(_FOR_THE_SEARCH, given):
            raise OptionError(f"--confirm searches for nothing. Leave out {search_flags}.")
        saved = _load_comparison(confirm)
        if "covariates" not in given:
            names = saved.study.covariates
        settings["covariates"] = [] if names == ["none"] else names
        cohort = saved.open_cohort(sources, settings["covariates"], reading)
        with resuming(output or report, lambda: (_identity(cohort), settings)):
            return _result(saved.confirm(*cohort, **settings), saved, details, output, report)

    sides = open_sides(data, other, names, keeping(within, reading, sources))
    if order is not None:
        sides = [_with_order(sides, listed_names([order]))]
    settings |= {"within": within, "covariates": names}
    with resuming(output or report, lambda: (_identity(sides), settings)):
        if save is None:
            found = km.compare(*sides, **settings)
        else:
            found = _compare_into(save, overwrite, sides, settings)
        result = _result(found, found, details, output, report)
    if save is not None:
        result = Result(result.fields | {"saved": save}, f"{result.text}\nSaved it to {save}")
    return result._replace(status=DRIFT) if fail_on_drift and found.pvalue <= ALPHA else result


def _identity(sides: Sequence["Collection | Table"]) -> list[str]:
    return [side.fingerprint() for side in sides]


def _load_comparison(path: str) -> "Differences":
    from kmedist.comparison.differences import Differences
    from kmedist.store.generation import open_store

    stored = open_store(path)
    if stored.kind != Differences.kind:
        raise OptionError(
            f"--confirm takes a store that compare --save wrote, and {path} is of the kind "
            f"{stored.kind!r}."
        )
    return Differences.from_store(stored)


def _with_order(sides: Sequence["Collection | Table"], order: list[str]) -> "Collection":
    """Give one labelled collection's labels an order."""
    import numpy as np

    from kmedist.comparison.labelling import positions_among
    from kmedist.data import Collection
    from kmedist.data.bag_table import group_names
    from kmedist.data.survival import is_survival

    bags = sides[0] if isinstance(sides[0], Collection) else sides[0].as_bags()
    if len(sides) > 1 or bags.labels is None or is_survival(bags.labels):
        raise OptionError("--order is for the classes of a --label, with no --event. Leave it out.")
    labels = group_names(np.unique(bags.labels))
    unknown = labels[positions_among(labels.tolist(), order) < 0]
    if len(unknown):
        raise OptionError(
            f"--order lacks the label {listing(unknown)}. List every label, lowest first."
        )
    return bags.with_table(replace(bags.table, label_order=tuple(order)))


def _compare_into(
    path: str, overwrite: bool, sides: Sequence["Collection | Table"], settings: dict[str, Any]
) -> "Differences":
    """Compare and save. The store is claimed first, and holds the checkpoints meanwhile."""
    import kmedist as km
    from kmedist.comparison.differences import Differences
    from kmedist.data.collection import inputs_of
    from kmedist.hashing import fingerprint
    from kmedist.store.checkpoints import checkpointing_in
    from kmedist.store.writer import StoreWriter

    job = fingerprint(km.__version__, _identity(sides), settings)
    with StoreWriter(path, Differences.kind, job, overwrite, inputs=inputs_of(*sides)) as writer:
        with checkpointing_in(writer.checkpoints):
            found = km.compare(*sides, **settings)
        found.write_into(writer)
    return found


def _result(
    found: "Differences | Confirmation",
    comparison: "Differences",
    details: bool,
    output: str | None,
    report: str | None,
) -> Result:
    """Write any table of points and any page, and give the findings."""
    import pandas as pd

    from kmedist.comparison.confirmation import Confirmation
    from kmedist.comparison.wording import summarize_differences

    if isinstance(found, Confirmation):
        cohort = found.cohort
        summary = found.summarize()
    else:
        cohort = found.search.cohort
        summary = summarize_differences(found, every_column=details)
    facts = summary.as_json()
    text = summary.as_text()
    if output is not None:
        tables = [comparison.assign(part) for part in cohort.parts]
        if len(cohort.events) == 2:
            # The same entities, and even the same file, may be on both sides.
            for side, table in zip(cohort.side_names, tables, strict=True):
                table.insert(0, "side" if "side" not in table else "compared_side", side)
        points = pd.concat(tables, ignore_index=True)
        points.attrs = {}
        write_table(points.drop(columns=["id", "point"]) if cohort.are_rows else points, output)
        facts["path"] = output
        text += f"\nWrote the regions of {len(points):,} points to {output}"
    if report is not None:
        from kmedist.report.comparison_page import comparison_page

        facts |= write_report(comparison_page(found), report)
    return Result(facts, text)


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
