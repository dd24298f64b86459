"""Flow cytometry files, through flowio."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kmedist.readers.files import File, file_errors
from kmedist.readers.names import column_names
from kmedist.readers.sheets import Part, Sheet, extra
from kmedist.readers.streams import check_whole, seekable


@dataclass
class FcsPart(Part):
    file: File
    name: str
    n_bytes: int

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, Any]:
        flow = _opened(self.file)
        with file_errors(self.name, "FCS"):
            events = flow.as_array().astype(
                "float32" if flow.data_type.upper() == "F" else "float64"
            )
        return {j: events[:, j] for j in (*numbers, *others)}


def _opened(file: File, only_text: bool = False) -> Any:
    flowio = extra("flowio", "fcs")
    with seekable(file) as content, file_errors(file.name, "FCS"):
        # Many instruments misstate the end of the data by one byte.
        return flowio.FlowData(
            content, only_text=only_text, ignore_offset_error=True, nextdata_offset=0
        )


def open_fcs(file: File) -> Sheet:
    """A column is named after its marker ($PnS) where that is given and unique, and else its channel ($PnN)."""
    flow = _opened(file, only_text=True)
    markers, n_bytes = (
        [each.strip() for each in flow.pns_labels],
        4 * flow.event_count * flow.channel_count,
    )
    check_whole(file.name, n_bytes)
    names = column_names(
        marker if marker and markers.count(marker) == 1 else channel
        for marker, channel in zip(markers, flow.pnn_labels, strict=True)
    )
    passive = {name: "the time of acquisition" for name in names if name.lower() == "time"}
    parts: list[Part] = [FcsPart(file, file.name, 2 * n_bytes)] if flow.event_count else []
    return Sheet(file.name, names, parts, passive=passive, is_bag=True)
