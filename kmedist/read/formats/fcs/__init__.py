"""Flow cytometry files, FCS 2.0 to 3.2.

They are parsed here because flowio shifts names after an empty keyword and ignores a parameter's
own type, and fcsparser needs NumPy 1.
"""

import io
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from kmedist.errors import DataError
from kmedist.read.cells import ColumnCells
from kmedist.read.files import File, file_errors
from kmedist.read.formats.base import FileFormat, Probe
from kmedist.read.formats.fcs.events import find_events
from kmedist.read.formats.fcs.keywords import MARKS, Keywords, data_sets
from kmedist.read.formats.fcs.parameters import Parameter, parameters_of
from kmedist.read.formats.fcs.spillover import Compensation, compensation_of, has_spillover
from kmedist.read.names import Names, column_names
from kmedist.read.options import ReadOptions
from kmedist.read.sheets import Part, Sheet, row_ranges
from kmedist.read.streams import read_range, seekable

_HEAD_EVENTS = 500


@dataclass
class FcsPart(Part):
    """Events ``start:stop`` of a data set whose first event is at byte ``origin``."""

    file: File
    name: str
    parameters: list[Parameter]
    compensation: Compensation | None
    origin: int
    start: int
    stop: int

    def __post_init__(self) -> None:
        self.first_row = self.start
        self.n_bytes = 8 * len(self.parameters) * (self.stop - self.start)

    def head(self) -> Part:
        return replace(self, stop=min(self.stop, self.start + _HEAD_EVENTS))

    def read(self, numbers: Sequence[int], others: Sequence[int]) -> dict[int, ColumnCells]:
        bounds = np.cumsum([0, *(parameter.n_bytes for parameter in self.parameters)]).tolist()
        start, stop = (self.origin + row * bounds[-1] for row in (self.start, self.stop))
        raw = np.frombuffer(read_range(self.file, start, stop), np.uint8).reshape(-1, bounds[-1])
        wanted = [*numbers, *others]
        mixed = self.compensation.positions if self.compensation else []
        with file_errors(self.name, "FCS"):
            columns = {
                j: self.parameters[j].values(raw[:, bounds[j] : bounds[j + 1]])
                for j in {*wanted, *mixed}
            }
        if self.compensation:
            unmixed = self.compensation.unmixing.T @ np.array([columns[j] for j in mixed])
            columns.update(zip(mixed, unmixed, strict=True))
        dtypes = [np.float32 if each.kind == "F" else np.float64 for each in self.parameters]
        return {j: columns[j].astype(dtypes[j], copy=False) for j in wanted}


def _open(probe: Probe, options: ReadOptions) -> list[Sheet]:
    """The first data set, or those whose numbers ``entry`` matches."""
    file = probe.file
    with seekable(file) as content:
        size = content.seek(0, io.SEEK_END)
        sets = {str(i): each for i, each in enumerate(data_sets(content, file.name), 1)}
    chosen = Names(sets).matching(options.entry or "1")
    if not chosen:
        raise DataError(
            f"{file.name} has no data set {options.entry!r}. Give entry= (--entry) a number from 1 "
            f"to {len(sets)}, or '*' for all."
        )
    sheets = [_sheet(file, sets[number], size, options) for number in chosen]
    if len(sheets) > 1:
        numbered = zip(sheets, chosen, strict=True)
        return [replace(sheet, name=f"{file.name}/{i}", path=i) for sheet, i in numbered]
    if options.entry is None and len(sets) > 1:
        problem = f"{file.name} holds {len(sets)} data sets"
        # Beckman Coulter's files hold the same events twice, in two versions of the format.
        are_copies = file.name.lower().endswith(".lmd") and len(sets) == 2
        # The recipes of store formats 1 and 2, which lack this key, mean the first data set.
        is_as_earlier = "layout" in options.earlier and "subject" not in options.earlier
        if not (are_copies or is_as_earlier):
            raise DataError(
                f"{problem}. Choose with entry= (--entry): a number, or '*' for a bag of each."
            )
        sheets[0].notes.append(f"{problem}, of which the first was read.")
    return sheets


def _sheet(file: File, keywords: Keywords, file_bytes: int, options: ReadOptions) -> Sheet:
    parameters = parameters_of(keywords)
    channels = [parameter.channel for parameter in parameters]
    events = find_events(keywords, sum(parameter.n_bytes for parameter in parameters), file_bytes)
    compensation = compensation_of(keywords, channels) if options.compensate else None
    parts: list[Part] = [
        FcsPart(file, file.name, parameters, compensation, events.start, start, stop)
        for start, stop in row_ranges(events.n_events, 8 * len(parameters))
    ]
    names = _names(parameters)
    clocks = [name for name, each in zip(names, parameters, strict=True) if each.is_clock]
    notes = []
    if has_spillover(keywords) and not options.compensate:
        notes.append("The spillover matrix was not applied, as --compensate would.")
    return Sheet(
        file.name,
        names,
        parts,
        passive=dict.fromkeys(clocks, "the time of acquisition"),
        notes=notes,
        doubts=[events.doubt] if events.doubt else [],
        doubt_code="events-left-out",
        channels=column_names(channels),
        is_bag=True,
    )


def _names(parameters: list[Parameter]) -> tuple[str, ...]:
    """A column has its stain's name ($PnS) if that is unique, or else its channel's ($PnN)."""
    stains = Counter(parameter.stain for parameter in parameters)
    names = [
        each.stain if each.stain and stains[each.stain] == 1 else each.channel
        for each in parameters
    ]
    counts = Counter(names)
    return column_names(
        name if counts[name] == 1 else f"{name} (P{j})" for j, name in enumerate(names, 1)
    )


FORMAT = FileFormat(
    name="fcs",
    extensions=("fcs", "lmd"),
    recognises=lambda probe: probe.magic.startswith(MARKS),
    open=_open,
    options=("entry", "compensate"),
)
