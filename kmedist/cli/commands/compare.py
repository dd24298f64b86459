"""`kmedist compare`: a two-sample test, where two samples differ, or distances between bags."""

from typing import TYPE_CHECKING, Annotated, Any

from kmedist.cli.differences import details_result, find_differences, refuse_kernel_flags
from kmedist.cli.inputs import load_like, open_both
from kmedist.cli.kernel_arguments import embedding_arguments, gram_arguments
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
from kmedist.cli.outputs import Result
from kmedist.cli.reports import check_report
from kmedist.cli.tables import as_csv, check_table_output, write_table
from kmedist.errors import OptionError, listing

if TYPE_CHECKING:
    import numpy as np

    from kmedist.data import Collection
    from kmedist.embedding.two_sample import TwoSampleResult

_DEFAULT_PERMUTATIONS = 999


def compare(
    data: Data,
    reading: Reading,
    embedding: Embedding,
    running: Running,
    other: Other = None,
    like: Like = None,
    distances: Annotated[
        bool, flag("Give the MMD between all pairs of bags, not a test.", "--distances")
    ] = False,
    details: Annotated[
        bool, flag("Say which columns and which regions differ.", "--details")
    ] = False,
    covariates: Annotated[
        Repeated, flag("Adjust for these columns, or size. Implies --details.", metavar="A,B")
    ] = None,
    report: Report = None,
    method: Annotated[
        str, flag("The test's form: auto, exact or linear.", metavar="NAME")
    ] = "auto",
    n_permutations: Annotated[
        int, flag("The number of permutations.", metavar="N")
    ] = _DEFAULT_PERMUTATIONS,
    output: Annotated[
        str | None,
        flag(
            "Write the distances here; or, with --details, each point's region.",
            "-o",
            "--output",
            metavar="CSV|PARQUET",
        ),
    ] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Test whether two samples differ and where, or measure the MMD between bags.

    Two files are compared row by row, or bag by bag with --bag. One file is split by a --label of
    two classes; without a label, it gives the distances. With --details or --report, the label may
    also have several classes or be a number, and gaps are compared too.
    """
    import kmedist as km

    check_table_output(output, overwrite)
    if details or covariates or report is not None:
        refuse_kernel_flags(embedding, like, distances, method)
        check_report(report, overwrite)
        found = find_differences(
            data, other, reading, listed_names(covariates), n_permutations, embedding.seed
        )
        return details_result(found, output, report)
    earlier = load_like(like)
    first, second = open_both(data, other, reading, earlier, as_samples=True)
    has_two_samples = second is not None or first.labels is not None
    if distances or output is not None or not has_two_samples:
        if method != "auto" or n_permutations != _DEFAULT_PERMUTATIONS:
            raise OptionError(
                "--method and --n-permutations apply to a test, but this call gives distances."
            )
        arguments = gram_arguments(embedding, earlier, first, second)
        values = km.mmd(first, second, **arguments, like=earlier)
        column_ids = first.ids if second is None else second.ids
        return _distances_result(values, first.ids, column_ids, output, running.json)
    if like is not None:
        raise OptionError(
            "--like applies to distances. "
            "A test fits its kernel on both samples, or takes --kernel."
        )
    names = [data, other]
    if second is None:
        names = _two_classes(first)
        first, second = (first[first.labels == name] for name in names)
    arguments = embedding_arguments(embedding)
    test = km.two_sample_test(
        first, second, **arguments, method=method, n_permutations=n_permutations
    )
    return _test_result(test, names, [len(first), len(second)])


def _two_classes(bags: "Collection") -> list[Any]:
    """The two values that the bags' labels take, in order."""
    from kmedist.tasks.targets import known_labels

    classes = sorted(set(known_labels(bags).tolist()))
    if len(classes) != 2:
        raise OptionError(
            f"A test compares two classes, but there are {listing(classes)}. "
            "Try --details or --distances."
        )
    return classes


def _test_result(test: "TwoSampleResult", names: list[Any], sizes: list[int]) -> Result:
    """Report a test between two samples of these names and sizes."""
    from kmedist.data.description import settings_of

    fields = {
        "statistic": test.statistic,
        "pvalue": test.pvalue,
        "method": test.method,
        "n_permutations": test.n_permutations,
        "kernel": settings_of(test.kernel),
        "names": names,
        "sizes": sizes,
    }
    text = (
        f"{names[0]} ({sizes[0]:,}) against {names[1]} ({sizes[1]:,}): "
        f"MMD² = {test.statistic:.3g}, p = {test.pvalue:.3g} "
        f"({test.method} test, {test.n_permutations:,} permutations)"
    )
    return Result(fields, text)


def _distances_result(
    values: "np.ndarray",
    ids: "np.ndarray",
    column_ids: "np.ndarray",
    output: str | None,
    as_json: bool,
) -> Result:
    """Write a matrix of distances to ``output``, or else give it as JSON or as CSV."""
    import pandas as pd

    fields: dict[str, Any] = {"shape": list(values.shape)}
    if output is None and as_json:
        fields |= {"ids": ids.tolist(), "column_ids": column_ids.tolist(), "mmd": values.tolist()}
        return Result(fields, "")
    table = pd.DataFrame(values, columns=column_ids.astype(str))
    # A bag may itself be called "id".
    table.insert(0, "" if "id" in table else "id", ids)
    if output is None:
        return Result(fields, as_csv(table).removesuffix("\n"))
    write_table(table, output)
    fields["path"] = output
    return Result(fields, f"Wrote {len(ids):,} × {len(column_ids):,} distances to {output}")
