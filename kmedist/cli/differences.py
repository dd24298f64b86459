"""The test of `kmedist compare`: the columns and regions that differ."""

from typing import TYPE_CHECKING

from kmedist.cli.inputs import open_compared
from kmedist.cli.options import Reading
from kmedist.cli.outputs import Result
from kmedist.cli.reports import write_report
from kmedist.cli.tables import as_records, write_table

if TYPE_CHECKING:
    from kmedist.comparison.compare import Differences


def find_differences(
    source: str,
    other: str | None,
    reading: Reading,
    covariates: list[str],
    n_permutations: int,
    seed: int,
) -> "Differences":
    """Open one input or two, and compare. Files are read as a store on the other side was."""
    import kmedist as km
    from kmedist.store.location import Location

    if other is None:
        sides = [open_compared(source, reading, None, covariates)]
    elif Location.from_path(other).is_store():
        second = open_compared(other, reading, None, covariates)
        sides = [open_compared(source, reading, second, covariates), second]
    else:
        first = open_compared(source, reading, None, covariates)
        sides = [first, open_compared(other, reading, first, covariates)]
    return km.compare(
        *sides, covariates=covariates, n_permutations=n_permutations, random_state=seed
    )


def differences_result(
    found: "Differences", details: bool, output: str | None, report: str | None
) -> Result:
    """Write any table of points and any page, and give the findings."""
    import pandas as pd

    from kmedist.comparison.result import findings_text

    cohort = found._search.cohort
    fields = {
        "pvalue": found.pvalue,
        "n_permutations": found.n_permutations,
        "sides": cohort.side_names,
        "sizes": cohort.side_sizes,
        "columns": as_records(found.columns),
        "regions": as_records(found.regions),
    }
    text = findings_text(found, every_column=details)
    if output is not None:
        points = pd.concat([found.assign(part) for part in cohort.parts], ignore_index=True)
        points.attrs = {}
        write_table(points.drop(columns=["id", "point"]) if cohort.are_rows else points, output)
        fields["path"] = output
        text += f"\nWrote the regions of {len(points):,} points to {output}"
    if report is not None:
        from kmedist.report.difference_pages import differences_page

        fields |= write_report(differences_page(found), report)
    return Result(fields, text)
