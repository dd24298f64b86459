"""Warning of measurements that can give away a label, as a row's number or a clock can."""

from collections.abc import Sequence

from kmedist.errors import listing, warn
from kmedist.readers.catalog import CellSample
from kmedist.readers.column_kinds import looks_like_a_clock, looks_like_row_numbers


def warn_of_row_numbers(names: Sequence[str], sample: CellSample) -> None:
    if len(names) > 200:
        # In a wide table, an index is near one end.
        names = [*names[:100], *names[-100:]]
    suspects = [name for name in names if looks_like_row_numbers(name, sample.get(name, ()))]
    if suspects:
        warn(
            "row-number",
            f"Column {listing(suspects)} looks like a row number, but is used as a measurement. If "
            "it is one, leave it out with exclude= (--exclude): it can give away the label.",
        )


def warn_of_clocks(names: Sequence[str], sample: CellSample) -> None:
    suspects = [name for name in names if looks_like_a_clock(name, sample.get(name, ()))]
    if suspects:
        warn(
            "clock",
            f"Column {listing(suspects)} looks like a clock, but is used as a measurement. It can "
            "give away a sample's batch or size, so leave it out with exclude= (--exclude). To use "
            "it, name it in columns= (--columns).",
        )
