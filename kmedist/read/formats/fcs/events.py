"""Where a data set's events lie. A file says so three times, and those need not agree."""

from typing import NamedTuple

from kmedist.errors import DataError
from kmedist.read.formats.fcs.keywords import HEADER_BYTES, Keywords


class Events(NamedTuple):
    """The position of the first event in the file, their number, and any warning."""

    start: int
    n_events: int
    doubt: str | None = None


def find_events(keywords: Keywords, event_bytes: int, file_bytes: int) -> Events:
    """Believe the offsets, of the keywords or of the header, that the count of events bears out."""
    name = keywords.name
    declared = keywords.count("TOT")
    offsets = [(keywords.count("BEGINDATA"), keywords.count("ENDDATA")), keywords.header_data]
    segments = [
        (keywords.origin + first, last + 1 - first)
        for first, last in offsets
        if HEADER_BYTES <= first <= last
    ]
    if not segments and not declared:
        return Events(0, 0)
    if not segments:
        raise DataError(f"{name} does not say where its events are. Export it again, as FCS 3.1.")
    # Many instruments misstate the end by one byte.
    within = [(start, size) for start, size in segments if start + size <= file_bytes + 1]
    needed = declared * event_bytes
    exact = {start for start, size in within if abs(size - needed) <= 1}
    starts = exact or {start for start, _ in within}
    if len(starts) > 1:
        raise DataError(
            f"{name} gives two places for its events, bytes {min(starts):,} and {max(starts):,}, "
            "and nothing tells which is right. Export it again, as FCS 3.1."
        )
    if not starts or (exact and min(starts) + needed > file_bytes):
        raise DataError(f"{name} is shorter than its header says. It is cut off.")
    [start] = starts
    size = max(size for own_start, size in within if own_start == start)
    held = min(size + 1, file_bytes - start) // event_bytes
    if exact or held == declared or not declared:
        return Events(start, declared or held)
    n_events = min(declared, held)
    doubt = (
        f"{name} declares {declared:,} events, but has room for {held:,}. {n_events:,} were read."
    )
    return Events(start, n_events, doubt)
