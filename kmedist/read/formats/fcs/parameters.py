"""What an FCS file says of each of its parameters, and their values from its bytes."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from kmedist.errors import DataError
from kmedist.read import limits
from kmedist.read.formats.fcs.keywords import Keywords
from kmedist.read.leaks import is_name_of_a_clock

_FLOAT_BYTES = {"F": 4, "D": 8}


@dataclass(frozen=True)
class Parameter:
    """A channel. A logarithmic one spans ``decades`` from ``lowest``, over its ``range``."""

    channel: str
    stain: str
    is_clock: bool
    # I, F or D; or A, for digits.
    kind: str
    n_bytes: int
    is_big_endian: bool
    range: float
    decades: float
    lowest: float
    divisor: float

    @classmethod
    def of(cls, keywords: Keywords, number: int) -> Self:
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
        else:
            divisor = keywords.number(f"{key}G", 1) or 1
        is_big_endian = kind != "A" and _is_big_endian(keywords)
        return cls(
            channel, stain, is_clock, kind, n_bytes, is_big_endian, span, decades, lowest, divisor
        )

    def values(self, raw: np.ndarray) -> np.ndarray:
        """Values on the linear scale, from an (events, ``n_bytes``) array of bytes."""
        if self.kind == "I":
            values = self._integers(raw).astype(np.float64)
        elif self.kind == "A":
            values = raw.view(f"S{self.n_bytes}")[:, 0].astype(np.float64)
        else:
            order = ">" if self.is_big_endian else "<"
            values = raw.view(f"{order}f{self.n_bytes}")[:, 0].astype(np.float64)
        if self.decades:
            values = self.lowest * 10 ** (self.decades * values / self.range)
        return values / self.divisor

    def _integers(self, raw: np.ndarray) -> np.ndarray:
        """Bits above the range hold the instrument's flags, and are masked."""
        padded = np.zeros((len(raw), 8), np.uint8)
        padded[:, : self.n_bytes] = raw[:, ::-1] if self.is_big_endian else raw
        integers = padded.view("<u8")[:, 0]
        if not 1 < self.range < 2**63:
            return integers
        return integers & np.uint64(2 ** (math.ceil(self.range) - 1).bit_length() - 1)


def parameters_of(keywords: Keywords) -> list[Parameter]:
    if keywords.values.get("MODE", "L").upper() != "L":
        raise keywords.refusal("MODE")
    count = keywords.count("PAR")
    if not count:
        raise keywords.refusal("PAR")
    limits.check_columns(keywords.name, count)
    return [Parameter.of(keywords, number) for number in range(1, count + 1)]


def _storage(keywords: Keywords, key: str) -> tuple[str, int]:
    """A parameter's type, which from FCS 3.2 on may be its own, and its number of bytes."""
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
    try:
        decades, lowest = map(float, keywords.values.get(f"{key}E", "0,0").split(","))
    except ValueError:
        raise keywords.refusal(f"{key}E") from None
    # The standard has the common but invalid "4,0" read as "4,1".
    return max(decades, 0), lowest or 1.0


def _seconds_per_tick(keywords: Keywords) -> float:
    """The clock is seldom used, so a step that cannot be read does not stop the file."""
    try:
        return keywords.number("TIMESTEP", 1) or 1
    except DataError:
        return 1


def _is_big_endian(keywords: Keywords) -> bool:
    order = keywords.text("BYTEORD").replace(" ", "").split(",")
    if not all(map(str.isdecimal, order)) or sorted(order) not in (order, order[::-1]):
        raise keywords.refusal("BYTEORD")
    return order != sorted(order)
