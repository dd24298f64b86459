"""The header and the keywords with which each data set of an FCS file begins."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from kmedist.errors import DataError
from kmedist.read import limits
from kmedist.read.streams import BinaryFile

HEADER_BYTES = 58
MARKS = (b"FCS2.0", b"FCS3.")
_LATIN_1 = {0xDC00 + byte: byte for byte in range(128, 256)}


@dataclass(frozen=True)
class Keywords:
    """One data set's keywords, in upper case and without their $. Empty ones are absent.

    Its offsets count from ``origin``, and ``header_data`` has the two that its header gives.
    """

    name: str
    origin: int
    header_data: tuple[int, int]
    values: dict[str, str]

    @classmethod
    def read(cls, content: BinaryFile, origin: int, name: str) -> Self:
        content.seek(origin)
        header = content.read(HEADER_BYTES)
        fields = [header[start : start + 8].strip() for start in range(10, 42, 8)]
        first, last, *data = (int(field) if field.isdigit() else 0 for field in fields)
        text = _segment(content, origin, first, last, name)
        if not header.startswith(MARKS) or not text:
            raise DataError(f"{name} lacks the keywords that describe its events. It is cut off.")
        keywords = cls(name, origin, (data[0], data[1]), _pairs(text))
        supplement_first = keywords.count("BEGINSTEXT")
        supplement_last = keywords.count("ENDSTEXT")
        supplement = _segment(content, origin, supplement_first, supplement_last, name)
        # Some instruments keep other things there.
        if supplement[:1] == text[:1]:
            keywords.values.update(_pairs(supplement) | keywords.values)
        return keywords

    def text(self, key: str) -> str:
        """A keyword without which the events cannot be read."""
        if key not in self.values:
            raise DataError(f"{self.name} lacks the keyword ${key}. Export it again, as FCS 3.1.")
        return self.values[key]

    def number(self, key: str, default: float) -> float:
        try:
            return float(self.values.get(key, default))
        except ValueError:
            raise self.refusal(key) from None

    def count(self, key: str) -> int:
        """An offset or a count, or 0 if the keyword holds none."""
        value = self.values.get(key, "")
        return int(value) if value.isdecimal() and len(value) < 40 else 0

    def refusal(self, key: str) -> DataError:
        return DataError(
            f"{self.name} has ${key} = {self.text(key)[:40]!r}, which cannot be read. Export it "
            "again, as FCS 3.1 in list mode."
        )


def data_sets(content: BinaryFile, name: str) -> Iterator[Keywords]:
    """The keywords of each data set. A pointer to no further one ends the file."""
    keywords = Keywords.read(content, 0, name)
    yield keywords
    while (step := keywords.count("NEXTDATA")) and step < 2**62:
        content.seek(keywords.origin + step)
        if not content.read(6).startswith(MARKS):
            return
        keywords = Keywords.read(content, keywords.origin + step, name)
        yield keywords


def _segment(content: BinaryFile, origin: int, first: int, last: int, name: str) -> bytes:
    if not HEADER_BYTES <= first < last < 2**62:
        return b""
    content.seek(origin + first)
    segment = content.read(min(last + 1 - first, limits.LONGEST_LINE + 1))
    if len(segment) > limits.LONGEST_LINE:
        raise DataError(
            f"{name} has more than the limit of {limits.LONGEST_LINE // 2**20} MB of keywords. "
            "Export it again without its analysis."
        )
    return segment


def _pairs(segment: bytes) -> dict[str, str]:
    """Two delimiters stand for one within a value, but straight after a key they enclose nothing.

    The standard forbids such empty values, and instruments write them.
    """
    delimiter = segment[:1]
    tokens = iter(segment[1:].split(delimiter))
    pieces: dict[bytes, list[bytes]] = {}
    value: list[bytes] = []
    for key in tokens:
        following = next(tokens, None)
        if following is None:
            break
        if key:
            value = pieces[key] = [following]
        else:
            value.append(following)
    pairs = {
        _as_text(key).upper().removeprefix("$"): _as_text(delimiter.join(value))
        for key, value in pieces.items()
    }
    return {key: value for key, value in pairs.items() if value}


def _as_text(raw: bytes) -> str:
    """FCS 3 prescribes UTF-8. Any other byte is Latin-1, whose code points are its bytes."""
    return raw.decode("utf-8", "surrogateescape").translate(_LATIN_1).strip(" \t\r\n\0")
