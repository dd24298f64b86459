"""Flow cytometry files, FCS 2.0 to 3.2.

A file is a chain of data sets. Each has a header with offsets, a segment of keywords, and its
events, a row of bytes for each. Values come out on the linear scale, and compensated.

They are parsed here because flowio shifts names after an empty keyword and ignores a parameter's
own type, and fcsparser needs NumPy 1.
"""

import io
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from kmedist.errors import DataError, listing
from kmedist.read import limits
from kmedist.read.files import BinaryFile, File, OpenFile, file_errors, open_content, read_range
from kmedist.read.formats.arrow_types import arrow_batch
from kmedist.read.names import Names, column_names, is_name_of_a_clock
from kmedist.read.raw_table import HEAD_ROWS, FormatOptions, Part, RawTable
from kmedist.store.upgrade import is_early_recipe

_MARKS = (b"FCS2.0", b"FCS3.")
_HEADER_BYTES = 58
_FLOAT_BYTES = {"F": 4, "D": 8}
# From the code points that stand for undecodable bytes to those of Latin-1.
_LATIN_1 = {0xDC00 + byte: byte for byte in range(128, 256)}
_SPILLOVER_KEYS = ("SPILLOVER", "SPILL")
_MAX_CONDITION_NUMBER = 1e8
# How FlowJo names the channels that it exports compensated. It keeps the matrix in the file.
_COMPENSATED_CHANNEL = re.compile(r"(?i)(FJ)?Comp[-_ ].+|<.+>")


# Keywords.


@dataclass(frozen=True)
class Keywords:
    """One data set's keywords, in upper case and without their $. Empty ones are absent.

    Its offsets count from ``origin``. ``data_offsets`` are those of the first and last byte of its
    events, as its header gives them.
    """

    name: str
    origin: int
    data_offsets: tuple[int, int]
    values: dict[str, str]

    @classmethod
    def from_file(cls, content: BinaryFile, origin: int, name: str) -> Self:
        """Read the header and the keywords of the data set that begins at byte ``origin``."""
        content.seek(origin)
        header = content.read(_HEADER_BYTES)
        fields = [header[start : start + 8].strip() for start in range(10, 42, 8)]
        first, last, *data = (int(field) if field.isdigit() else 0 for field in fields)
        text = _read_segment(content, origin, first, last, name)
        if not header.startswith(_MARKS) or not text:
            raise DataError(f"{name} lacks the keywords that describe its events. It is cut off.")
        keywords = cls(name, origin, (data[0], data[1]), _parse_keywords(text))
        supplement_first = keywords.count("BEGINSTEXT")
        supplement_last = keywords.count("ENDSTEXT")
        supplement = _read_segment(content, origin, supplement_first, supplement_last, name)
        # Some instruments keep other things there, which do not begin with the delimiter.
        if supplement[:1] == text[:1]:
            keywords.values.update(_parse_keywords(supplement) | keywords.values)
        return keywords

    def text(self, key: str) -> str:
        """Return a keyword without which the events cannot be read."""
        if key not in self.values:
            raise DataError(f"{self.name} lacks the keyword ${key}. Export it again, as FCS 3.1.")
        return self.values[key]

    def number(self, key: str, default: float) -> float:
        """Return a keyword that must be a number if it is there."""
        try:
            return float(self.values.get(key, default))
        except ValueError:
            raise self.refusal(key) from None

    def count(self, key: str) -> int:
        """Return an offset or a count, or 0 if the keyword holds none."""
        value = self.values.get(key, "")
        return int(value) if value.isdecimal() and len(value) < 40 else 0

    def refusal(self, key: str) -> DataError:
        """Make the error for a keyword whose value cannot be read."""
        return DataError(
            f"{self.name} has ${key} = {self.text(key)[:40]!r}, which cannot be read. Export it "
            "again, as FCS 3.1 in list mode."
        )


def _read_data_sets(content: BinaryFile, name: str) -> Iterator[Keywords]:
    """Yield the keywords of each data set. A pointer that leads to none ends the file."""
    origin = 0
    while True:
        keywords = Keywords.from_file(content, origin, name)
        yield keywords
        step = keywords.count("NEXTDATA")
        if not 0 < step < 2**62:
            return
        origin += step
        content.seek(origin)
        if not content.read(6).startswith(_MARKS):
            return


def _read_segment(content: BinaryFile, origin: int, first: int, last: int, name: str) -> bytes:
    if not _HEADER_BYTES <= first < last < 2**62:
        return b""
    content.seek(origin + first)
    segment = content.read(min(last + 1 - first, limits.MAX_LINE_BYTES + 1))
    if len(segment) > limits.MAX_LINE_BYTES:
        raise DataError(
            f"{name} has more than the limit of {limits.MAX_LINE_BYTES // 2**20} MB of keywords. "
            "Export it again without its analysis."
        )
    return segment


def _parse_keywords(segment: bytes) -> dict[str, str]:
    """Split a segment, whose first byte is its delimiter, into keys and values.

    Within a value, two delimiters stand for one. Straight after a key they enclose an empty value,
    which the standard forbids and instruments write.
    """
    delimiter = segment[:1]
    tokens = iter(segment[1:].split(delimiter))
    pieces: dict[bytes, list[bytes]] = {}
    value: list[bytes] = []
    for key, following in zip(tokens, tokens, strict=False):
        if key:
            value = [following]
            pieces[key] = value
        else:
            value.append(following)
    pairs = {
        _decode(key).upper().removeprefix("$"): _decode(delimiter.join(value))
        for key, value in pieces.items()
    }
    return {key: value for key, value in pairs.items() if value}


def _decode(raw: bytes) -> str:
    """Decode UTF-8, which FCS 3 prescribes, and take any other byte for Latin-1."""
    return raw.decode("utf-8", "surrogateescape").translate(_LATIN_1).strip(" \t\r\n\0")


# Parameters and events.


@dataclass(frozen=True)
class Parameter:
    """How one channel is stored. A logarithmic one spans ``decades`` from ``lowest``."""

    channel: str
    stain: str
    is_clock: bool
    # I for integers, F or D for floats, or A for digits.
    kind: str
    n_bytes: int
    is_big_endian: bool
    # The number of values that an integer can take.
    range: float
    decades: float
    lowest: float
    # The gain, or a clock's ticks per second.
    divisor: float

    @classmethod
    def from_keywords(cls, keywords: Keywords, number: int, has_log_gain: bool) -> Self:
        """Describe the parameter with this number, counted from 1.

        The standard's gain is that of a linear amplifier, so a logarithmic channel is divided by
        it only with ``has_log_gain``.
        """
        key = f"P{number}"
        values = keywords.values
        channel = values.get(f"{key}N", key)
        stain = values.get(f"{key}S", "")
        is_clock = values.get(f"{key}TYPE", "").lower() == "time"
        is_clock |= is_name_of_a_clock(channel) or is_name_of_a_clock(stain)
        kind, n_bytes = _storage(keywords, key)
        # Floats are linear already, whatever is left over from the instrument's amplifier.
        decades, lowest = (0.0, 1.0) if kind in _FLOAT_BYTES else _amplification(keywords, key)
        span = 0.0 if kind in _FLOAT_BYTES else keywords.number(f"{key}R", 0)
        if not math.isfinite(span) or (decades and span <= 0):
            raise keywords.refusal(f"{key}R")
        if channel.lower() == "time":
            divisor = 1 / _seconds_per_tick(keywords)
        elif decades and not has_log_gain:
            divisor = 1
        else:
            divisor = keywords.number(f"{key}G", 1) or 1
        is_big_endian = kind != "A" and _is_big_endian(keywords)
        return cls(
            channel, stain, is_clock, kind, n_bytes, is_big_endian, span, decades, lowest, divisor
        )

    def linear_values(self, raw: np.ndarray) -> np.ndarray:
        """Convert bytes of shape (events, ``n_bytes``) to floats on the linear scale."""
        if self.kind == "I":
            values = self._integers(raw).astype(np.float64)
        elif self.kind == "A":
            values = raw.view(f"S{self.n_bytes}")[:, 0].astype(np.float64)
        else:
            order = ">" if self.is_big_endian else "<"
            values = raw.view(f"{order}f{self.n_bytes}")[:, 0].astype(f"f{self.n_bytes}")
        if self.decades:
            values = self.lowest * 10 ** (self.decades * values / self.range)
        return values if self.divisor == 1 else np.divide(values, self.divisor, dtype=np.float64)

    def _integers(self, raw: np.ndarray) -> np.ndarray:
        padded = np.zeros((len(raw), 8), np.uint8)
        padded[:, : self.n_bytes] = raw[:, ::-1] if self.is_big_endian else raw
        integers = padded.view("<u8")[:, 0]
        if not 1 < self.range < 2**63:
            return integers
        # The bits above the range hold the instrument's flags.
        return integers & np.uint64(2 ** (math.ceil(self.range) - 1).bit_length() - 1)


def _parameters(keywords: Keywords, has_log_gain: bool) -> list[Parameter]:
    if keywords.values.get("MODE", "L").upper() != "L":
        raise keywords.refusal("MODE")
    count = keywords.count("PAR")
    if not count:
        raise keywords.refusal("PAR")
    limits.check_columns(keywords.name, count)
    return [Parameter.from_keywords(keywords, j + 1, has_log_gain) for j in range(count)]


def _storage(keywords: Keywords, key: str) -> tuple[str, int]:
    """Return a parameter's type, which from FCS 3.2 on may be its own, and its number of bytes."""
    type_key = f"{key}DATATYPE" if f"{key}DATATYPE" in keywords.values else "DATATYPE"
    kind = keywords.text(type_key).upper()
    if kind in _FLOAT_BYTES:
        return kind, _FLOAT_BYTES[kind]
    if kind not in ("I", "A"):
        raise keywords.refusal(type_key)
    width = keywords.count(f"{key}B")
    if not 0 < width <= 64 or (kind == "I" and width % 8):
        raise keywords.refusal(f"{key}B")
    return kind, width if kind == "A" else width // 8


def _amplification(keywords: Keywords, key: str) -> tuple[float, float]:
    """Return a parameter's number of decades, which is 0 if it is linear, and its lowest value."""
    try:
        decades, lowest = map(float, keywords.values.get(f"{key}E", "0,0").split(","))
    except ValueError:
        raise keywords.refusal(f"{key}E") from None
    # The standard has the common but invalid "4,0" read as "4,1".
    return max(decades, 0), lowest or 1.0


def _seconds_per_tick(keywords: Keywords) -> float:
    try:
        return keywords.number("TIMESTEP", 1) or 1
    except DataError:
        # The clock is seldom used, so a step that cannot be read does not stop the file.
        return 1


def _is_big_endian(keywords: Keywords) -> bool:
    order = keywords.text("BYTEORD").replace(" ", "").split(",")
    if not all(map(str.isdecimal, order)) or sorted(order) not in (order, order[::-1]):
        raise keywords.refusal("BYTEORD")
    return order != sorted(order)


class _Events(NamedTuple):
    """The position of a data set's first event in the file, their number, and any warning."""

    start: int
    n_events: int
    warning: str | None = None


def _locate_events(keywords: Keywords, event_bytes: int, file_bytes: int) -> _Events:
    """Find the events, by those offsets of the keywords or the header that fit their count."""
    name = keywords.name
    declared = keywords.count("TOT")
    offsets = [(keywords.count("BEGINDATA"), keywords.count("ENDDATA")), keywords.data_offsets]
    segments = [
        (keywords.origin + first, last + 1 - first)
        for first, last in offsets
        if _HEADER_BYTES <= first <= last
    ]
    if not segments and not declared:
        return _Events(0, 0)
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
        return _Events(start, declared or held)
    n_events = min(declared, held)
    warning = (
        f"{name} declares {declared:,} events, but has room for {held:,}. {n_events:,} were read."
    )
    return _Events(start, n_events, warning)


# Compensation: taking out of each channel the light that spills into it from the others.


class Compensation(NamedTuple):
    """The parameters at ``positions``, as a row, times ``unmixing`` are their true values."""

    positions: list[int]
    unmixing: np.ndarray


def _wants_compensation(options: FormatOptions) -> bool | None:
    """Return the user's choice, or else that of the earlier data's recipe, or else None."""
    if options.compensate is None and "layout" in options.earlier:
        return bool(options.earlier.get("compensate"))
    return options.compensate


def _spillover_text(keywords: Keywords) -> str | None:
    """Return the spillover matrix as it is written. A matrix of no channels is none."""
    texts = (keywords.values.get(key, "") for key in _SPILLOVER_KEYS)
    return next((text for text in texts if text.strip("0, ")), None)


def _plan_compensation(
    keywords: Keywords, parameters: list[Parameter], options: FormatOptions
) -> tuple[Compensation | None, bool, str | None]:
    """Decide how a data set is compensated.

    Return what there is to apply, whether its values then count as compensated, and any note.
    """
    wanted = _wants_compensation(options)
    text = _spillover_text(keywords)
    if any(_COMPENSATED_CHANNEL.fullmatch(parameter.channel) for parameter in parameters):
        return None, wanted is not False, "The files are compensated already."
    if wanted is False:
        return None, False, text and "The spillover matrix was not applied."
    if text is None:
        if "compensate" in options.given:
            raise _compensation_refusal(keywords, "no spillover matrix")
        return None, False, None
    compensation = _parse_spillover(text, keywords, parameters)
    if np.array_equal(compensation.unmixing, np.eye(len(compensation.positions))):
        return None, True, None
    if wanted is None and keywords.values.get("ORIGINALITY", "").lower() == "datamodified":
        raise DataError(
            f"{keywords.name} has a spillover matrix, but its values were changed after they were "
            "acquired, so it may have been applied. Say whether to apply it, with compensate= "
            "(--compensate or --no-compensate)."
        )
    return compensation, True, "Each file's own spillover matrix was applied."


def _parse_spillover(text: str, keywords: Keywords, parameters: list[Parameter]) -> Compensation:
    """Parse and invert a matrix that is written as its size n, n names, and n * n numbers."""
    count, *fields = (field.strip() for field in text.rstrip(",").split(","))
    try:
        size = int(count)
        matrix = np.array(fields[size:], float).reshape(size, size)
    except ValueError:
        problem = "a spillover matrix without all its numbers"
        raise _compensation_refusal(keywords, problem) from None
    channels = [parameter.channel for parameter in parameters]
    # Some instruments give the parameters' numbers in place of their names.
    by_name = {str(j + 1): j for j in range(len(channels))}
    by_name |= {channel: j for j, channel in enumerate(channels)}
    names = fields[:size]
    for name in names:
        if name not in by_name or channels.count(name) > 1 or names.count(name) > 1:
            problem = f"a spillover matrix for {name!r}, which is not one channel"
            raise _compensation_refusal(keywords, problem)
    if not size or not np.isfinite(matrix).all() or np.linalg.cond(matrix) > _MAX_CONDITION_NUMBER:
        raise _compensation_refusal(keywords, "a spillover matrix that cannot be inverted")
    return Compensation([by_name[name] for name in names], np.linalg.inv(matrix))


def _compensation_refusal(keywords: Keywords, problem: str) -> DataError:
    return DataError(
        f"{keywords.name} has {problem}. Export it with its matrix; or read the values as they "
        "are, with compensate=False (--no-compensate)."
    )


# Tables.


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
        return replace(self, stop=min(self.stop, self.start + HEAD_ROWS))

    def read_batch(self, columns: Sequence[int], numbers: Collection[int] = ()) -> pa.RecordBatch:
        bounds = np.cumsum([0, *(parameter.n_bytes for parameter in self.parameters)]).tolist()
        event_bytes = bounds[-1]
        content = read_range(
            self.file, self.origin + self.start * event_bytes, self.origin + self.stop * event_bytes
        )
        raw = np.frombuffer(content, np.uint8).reshape(-1, event_bytes)
        mixed = self.compensation.positions if self.compensation else []
        with file_errors(self.name, "FCS"):
            values = {
                j: self.parameters[j].linear_values(raw[:, bounds[j] : bounds[j + 1]])
                for j in {*columns, *mixed}
            }
        if self.compensation:
            unmixed = self.compensation.unmixing.T @ np.array(
                [values[j] for j in mixed], np.float64
            )
            values.update(zip(mixed, unmixed, strict=True))
        dtypes = [np.float32 if each.kind == "F" else np.float64 for each in self.parameters]
        return arrow_batch(values[j].astype(dtypes[j], copy=False) for j in columns)


def is_fcs(opened: OpenFile) -> bool:
    return opened.magic.startswith(_MARKS)


def open_fcs(opened: OpenFile, options: FormatOptions) -> list[RawTable]:
    """Open each data set as a bag, or only those whose numbers ``options.entry`` matches."""
    file = opened.file
    with open_content(file, "FCS") as content:
        file_bytes = content.seek(0, io.SEEK_END)
        sets = {str(i): each for i, each in enumerate(_read_data_sets(content, file.name), 1)}
    chosen = _choose_data_sets(sets, file, options)
    tables = [_table(file, sets[number], file_bytes, options) for number in chosen]
    if len(tables) > 1:
        numbered = zip(tables, chosen, strict=True)
        return [replace(table, name=f"{file.name}/{i}", path=i) for table, i in numbered]
    if options.entry is None and len(sets) > 1:
        note = f"{file.name} holds {len(sets)} data sets, of which number {chosen[0]} was read."
        tables[0].notes.append(note)
    return tables


def _choose_data_sets(sets: dict[str, Keywords], file: File, options: FormatOptions) -> list[str]:
    if options.entry is not None:
        chosen = Names(sets).matching(options.entry)
        if not chosen:
            raise DataError(
                f"{file.name} has no data set {options.entry!r}. Give entry= (--entry) a number "
                f"from 1 to {len(sets)}, or '*' for all."
            )
        return chosen
    counts = {number: keywords.values.get("TOT") for number, keywords in sets.items()}
    # Beckman Coulter's files hold the same events twice, in two versions of the format.
    is_lmd = file.name.lower().endswith(".lmd")
    are_copies = is_lmd and len(sets) == 2 and sets["1"].count("TOT") == sets["2"].count("TOT")
    if are_copies or is_early_recipe(options.earlier):
        return ["1"]
    return [number for number, count in counts.items() if count != "0"] or ["1"]


def _table(file: File, keywords: Keywords, file_bytes: int, options: FormatOptions) -> RawTable:
    # A recipe means gains on logarithmic channels too, unless it records otherwise.
    has_log_gain = "layout" in options.earlier and options.earlier.get("log_gains", True)
    parameters = _parameters(keywords, has_log_gain)
    event_bytes = sum(parameter.n_bytes for parameter in parameters)
    events = _locate_events(keywords, event_bytes, file_bytes)
    compensation, is_compensated, note = _plan_compensation(keywords, parameters, options)
    parts: list[Part] = [
        FcsPart(file, file.name, parameters, compensation, events.start, start, stop)
        for start, stop in limits.row_ranges(events.n_events, 8 * len(parameters))
    ]
    names = _column_names(parameters)
    clocks = [name for name, each in zip(names, parameters, strict=True) if each.is_clock]
    recorded = {} if has_log_gain else {"log_gains": False}
    if is_compensated:
        recorded["compensate"] = True
    return RawTable(
        file.name,
        names,
        parts,
        ignored=dict.fromkeys(clocks, "the time of acquisition"),
        channels=column_names(parameter.channel for parameter in parameters),
        is_bag=True,
        recorded=recorded,
        notes=[note] if note else [],
        warnings=[("events-left-out", events.warning)] if events.warning else [],
    )


def _column_names(parameters: list[Parameter]) -> tuple[str, ...]:
    """Name each column after its stain ($PnS) if that is unique, or else its channel ($PnN)."""
    stains = Counter(parameter.stain for parameter in parameters)
    names = [
        each.stain if each.stain and stains[each.stain] == 1 else each.channel
        for each in parameters
    ]
    counts = Counter(names)
    return column_names(
        name if counts[name] == 1 else f"{name} (P{j})" for j, name in enumerate(names, 1)
    )


def warn_of_missing_spillover(tables: Sequence[RawTable], options: FormatOptions) -> None:
    """Add a warning if some data sets have no matrix, while others or the earlier data had one.

    They are taken to be compensated already, so all count as compensated.
    """
    data_sets = [table for table in tables if any(isinstance(p, FcsPart) for p in table.parts[:1])]
    lacking = [table for table in data_sets if "compensate" not in table.recorded]
    if lacking and (len(lacking) < len(data_sets) or _wants_compensation(options)):
        message = (
            f"{listing(table.name for table in lacking)} has no spillover matrix, unlike the other "
            "data, so it is comparable only if it was compensated before it was exported."
        )
        lacking[0].warnings.append(("not-compensated", message))
        lacking[0].recorded["compensate"] = True


def share_channel_names(tables: Sequence[RawTable], mentioned: Sequence[str]) -> None:
    """Give a channel one name in all files, where only some of them name its stain.

    That is the stain's if it is among the ``mentioned`` entries of the options, and else the
    channel's. A mentioned channel goes by its own name too. A stain that moves between channels
    keeps its name.
    """
    spellings: dict[str, set[str]] = defaultdict(set)
    for channels, columns in {(table.channels, table.columns) for table in tables}:
        for channel, column in zip(channels, columns, strict=False):
            spellings[channel].add(column)
    if not spellings:
        return
    asked_for = Names(name for entry in mentioned for name in (entry, *entry.split(",")))
    n_channels = Counter(name for names in spellings.values() for name in names)
    shared = {}
    for channel, names in spellings.items():
        stains = names - {channel}
        has_moved = any(n_channels[stain] > 1 for stain in stains)
        if channel in names and len(stains) == 1 and not has_moved:
            [stain] = stains
            shared[channel] = stain if asked_for.find(stain) else channel
        elif channel not in n_channels and asked_for.find(channel):
            shared[channel] = channel
    for table in tables:
        pairs = zip(table.channels, table.columns, strict=False)
        renamed = {column: shared.get(channel, column) for channel, column in pairs}
        if any(old != new for old, new in renamed.items()):
            table.rename_columns(renamed)
            table.notes.append("Some channels go by one name in all files, whatever their stains.")
