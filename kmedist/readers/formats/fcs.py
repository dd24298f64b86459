"""Flow cytometry files, through flowio."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kmedist.readers.cells import ColumnCells
from kmedist.readers.files import File, file_errors
from kmedist.readers.formats.base import FileFormat, Probe, import_extra
from kmedist.readers.names import column_names
from kmedist.readers.options import ReadOptions
from kmedist.readers.sheets import Part, Sheet
from kmedist.readers.streams import check_whole, seekable


@dataclass
class FcsPart(Part):
    """All the events of a file, which can only be read whole."""

    file: File
    name: str
    n_bytes: int

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, ColumnCells]:
        flow = _flow_data(self.file)
        with file_errors(self.name, "FCS"):
            dtype = "float32" if flow.data_type.upper() == "F" else "float64"
            events = flow.as_array().astype(dtype)
        return {j: events[:, j] for j in (*numbers, *others)}


def _flow_data(file: File, only_text: bool = False) -> Any:
    flowio = import_extra("flowio", "fcs")
    with seekable(file) as content, file_errors(file.name, "FCS"):
        # Many instruments misstate the end of the data by one byte.
        return flowio.FlowData(
            content, only_text=only_text, ignore_offset_error=True, nextdata_offset=0
        )


def _open(probe: Probe, options: ReadOptions) -> list[Sheet]:
    """A column is named after its marker ($PnS) if that is unique, or else its channel ($PnN)."""
    file = probe.file
    flow = _flow_data(file, only_text=True)
    n_bytes = 4 * flow.event_count * flow.channel_count
    check_whole(file.name, n_bytes)
    markers = [label.strip() for label in flow.pns_labels]
    names = column_names(
        marker if marker and markers.count(marker) == 1 else channel
        for marker, channel in zip(markers, flow.pnn_labels, strict=True)
    )
    passive = {name: "the time of acquisition" for name in names if name.lower() == "time"}
    parts: list[Part] = [FcsPart(file, file.name, 2 * n_bytes)] if flow.event_count else []
    return [Sheet(file.name, names, parts, passive=passive, is_bag=True)]


FORMAT = FileFormat(
    name="fcs",
    extensions=("fcs", "lmd"),
    recognises=lambda probe: probe.magic.startswith((b"FCS2.0", b"FCS3.")),
    open=_open,
)
