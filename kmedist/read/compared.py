"""Reading one side of a comparison, whose gaps and categories are its own."""

from kmedist.data import Bags
from kmedist.data.table import Table
from kmedist.read.bags import bags_of
from kmedist.read.formats.frames import TableSource
from kmedist.read.input_summary import report
from kmedist.read.options import ReadOptions
from kmedist.read.pipeline import read


def read_compared(source: TableSource, options: ReadOptions) -> Bags | Table:
    """Bags; or a table, which holds nothing for each row, if its rows have nothing but values."""
    result = read(source, options.for_comparing())
    if result.summary["n_imputed"]:
        result.summary["notes"].append(f"Its {result.summary['n_imputed']:,} gaps count as gaps.")
        result.summary["n_imputed"] = 0
    if result.bags is not None or result.per_row or result.layout.weight:
        return bags_of(result)
    table = Table(result.points, result.columns, {}, result.recipe)
    table.summary = result.summary
    report(result.summary)
    return table
