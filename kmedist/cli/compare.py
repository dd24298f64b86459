import copy
from dataclasses import replace
from typing import Annotated, Any

from kmedist.cli.command import Result
from kmedist.cli.inputs import open_both, open_data
from kmedist.cli.options import Data, Embedding, Like, Other, Overwrite, Reading, Running, flag
from kmedist.cli.outputs import as_csv, check_table_output, write_table
from kmedist.errors import OptionError, listing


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
    method: Annotated[
        str, flag("The test's form: auto, exact or linear.", metavar="NAME")
    ] = "auto",
    n_permutations: Annotated[int, flag("The number of permutations.", metavar="N")] = 999,
    output: Annotated[
        str | None, flag("Write the distances here.", "-o", "--output", metavar="CSV|PARQUET")
    ] = None,
    overwrite: Overwrite = False,
) -> Result:
    """Test whether two samples differ, or measure the MMD between bags.

    Two files are compared row by row, or bag by bag with --bag. One file is split by a --label of two classes;
    without a label, it gives the distances.
    """
    import kmedist as km
    from kmedist.data.description import settings_of

    check_table_output(output, overwrite)
    earlier = like and km.load(like)
    if other is not None and earlier is None:
        first, second = _open_with_own_categories(data, other, reading)
    else:
        first, second = open_both(data, other, reading, earlier, rows_as_bags=True)
    if distances or output is not None or (second is None and first.labels is None):
        if (method, n_permutations) != ("auto", 999):
            raise OptionError(
                "--method and --n-permutations apply to a test, but this call gives distances."
            )
        arguments = embedding.gram_arguments(earlier, first, second) | {"like": earlier}
        return _distances(first, second, arguments, output, running.json)
    if like is not None:
        raise OptionError(
            "--like applies to distances. A test fits its kernel on both samples, or takes --kernel."
        )
    names = [data, other]
    if second is None:
        names = sorted(set(first.labels.tolist()))
        if len(names) != 2:
            raise OptionError(
                f"A test compares two classes, but there are {listing(names)}. Try --distances."
            )
        first, second = (first[first.labels == name] for name in names)
    found = km.two_sample_test(
        first, second, **embedding.arguments(), method=method, n_permutations=n_permutations
    )
    fields = {
        name: getattr(found, name) for name in ("statistic", "pvalue", "method", "n_permutations")
    }
    fields |= {
        "kernel": settings_of(found.kernel),
        "names": names,
        "sizes": [len(first), len(second)],
    }
    return Result(
        fields,
        f"{names[0]} ({len(first):,}) against {names[1]} ({len(second):,}): MMD² = {found.statistic:.3g}, "
        f"p = {found.pvalue:.3g} ({found.method} test, {found.n_permutations:,} permutations)",
    )


def _open_with_own_categories(data: str, other: str, reading: Reading) -> tuple[Any, Any]:
    """The first is read as the second was, but keeps its own categories, which the comparison unites."""
    import kmedist as km
    from kmedist.store.location import Location

    second = reference = open_data(other, reading, rows_as_bags=True)
    if (
        isinstance(second, km.Bags)
        and second.recipe
        and (categories := second.recipe.get("categories"))
    ):
        reference = copy.copy(second)
        reference.recipe = second.recipe | {"categories": {}}
        if not Location.of(data).is_store():
            reading = replace(reading, categorical=list(categories))
    return open_data(data, reading, reference, rows_as_bags=True), second


def _distances(
    first: Any, second: Any, arguments: dict[str, Any], output: str | None, as_json: bool
) -> Result:
    import pandas as pd

    import kmedist as km

    values, column_ids = km.mmd(first, second, **arguments), (second or first).ids
    fields: dict[str, Any] = {"shape": list(values.shape)}
    if output is None and as_json:
        return Result(
            fields
            | {
                "ids": first.ids.tolist(),
                "column_ids": column_ids.tolist(),
                "mmd": values.tolist(),
            },
            "",
        )
    table = pd.DataFrame(values, columns=column_ids.astype(str))
    table.insert(0, "" if "id" in table else "id", first.ids)
    if output is None:
        return Result(fields, as_csv(table).removesuffix("\n"))
    write_table(table, output)
    return Result(
        fields | {"path": output},
        f"Wrote {len(first):,} × {len(column_ids):,} distances to {output}",
    )
