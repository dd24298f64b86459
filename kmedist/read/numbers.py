"""Numbers, and their absence, as people write them."""

import re
from collections.abc import Iterable, Sequence

_PLAINLY_A_NUMBER = re.compile(
    r"[-+]?((0|[1-9]\d{0,14}|[1-9]\d{0,2}([.,' ]\d{3}){1,4})([.,]\d*)?|[.,]\d+)"
    r"([eE][-+]?\d+)?( ?%)?"
)
_TO_ASCII = str.maketrans(
    "０１２３４５６７８９．，＋－−–\u00a0\u202f\u2009’", "0123456789.,+---   '"
)
_ACCOUNTING_NEGATIVE = re.compile(r"\((?P<bracketed>.+)\)|(?P<trailing>.*\d)-")
_INFINITE = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_LOOKS_NUMERIC = re.compile(
    r"[<>~$€£¥(]?[-+]?[$€£¥]? ?[.,]?\d+([.,' ]\d{3})*([.,]\d*)?([eEdD][-+]?\d+)?[)-]? ?[%$€£¥]?"
)
# By mark: a number such as 1,234, in which the mark could be either kind.
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}") for mark in ".,"}
# By decimal mark: a number, whose thousands the other mark may separate.
_NUMBER = {
    point: re.compile(
        r"(?P<sign>[-+]?)"
        rf"(?P<integer>\d*|[1-9]\d{{0,2}}(?P<gap>[{other}' ])\d{{3}}(?:(?P=gap)\d{{3}})*)"
        rf"(?:[{point}](?P<fraction>\d*))?"
        r"(?:[eE](?P<power>[-+]?\d+)|[dD](?P<fortran>[-+]\d+))?(?P<percent> ?%)?",
        re.ASCII,
    )
    for point, other in ((".", ","), (",", "."))
}
_MAX_NUMBER_LENGTH = 400


class AmbiguousNumberError(ValueError):
    """A number's comma could be a decimal mark or a thousands separator."""


def missing_words(na_values: Sequence[str] | None, usual: Sequence[str]) -> Sequence[str]:
    """List what means "missing" in text. An empty entry in ``na_values`` drops the ``usual``."""
    if na_values is None:
        return usual
    return [*na_values, *usual] if na_values and all(na_values) else na_values


def _normalized(cell: str) -> str:
    """Write a cell in ASCII, with a leading minus for the accountant's (2) or 2-."""
    if not cell.isascii():
        cell = cell.translate(_TO_ASCII)
    cell = cell.strip()
    negative = _ACCOUNTING_NEGATIVE.fullmatch(cell) if cell.endswith((")", "-")) else None
    if negative:
        return f"-{negative['bracketed'] or negative['trailing']}"
    return cell


def looks_numeric(cell: str) -> bool:
    """Say whether a cell is meant as a number.

    This is wider than what can be parsed, so that a column of such cells gives an error, and is
    not taken for text.
    """
    return len(cell) < _MAX_NUMBER_LENGTH and bool(
        _LOOKS_NUMERIC.fullmatch(_normalized(cell)) or _INFINITE.fullmatch(cell)
    )


def is_infinite(cell: str) -> bool:
    return _INFINITE.fullmatch(cell) is not None


def are_mostly_numbers(words: Sequence[str]) -> bool:
    """Say whether there are any words, and at least half of them look like numbers."""
    return 2 * sum(map(looks_numeric, words)) >= len(words) > 0


def parse_number(cell: str, decimal: str | None) -> float | None:
    """Parse a cell, or return None. ``decimal`` is None if the file has not shown its mark."""
    cell = _normalized(cell)
    if decimal is None and _GROUPED[","].fullmatch(cell):
        raise AmbiguousNumberError
    if _INFINITE.fullmatch(cell):
        return float(cell)
    match = _NUMBER[decimal or "."].fullmatch(cell)
    if not match or not (match["integer"] or match["fraction"]):
        return None
    integer = match["integer"].replace(match["gap"] or " ", "")
    fraction = match["fraction"] or "0"
    power = match["power"] or match["fortran"] or "0"
    number = float(f"{match['sign']}{integer}.{fraction}e{power}")
    return number / 100 if match["percent"] else number


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Find the mark that more cells need, or None. A cell such as 1,234 has no say."""
    votes = {".": 0, ",": 0}
    for cell in cells:
        if "." in cell or "," in cell:
            readable = [mark for mark in votes if parse_number(cell, mark) is not None]
            if len(readable) == 1:
                votes[readable[0]] += 1
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def is_grouped(cell: str, mark: str) -> bool:
    """Say whether a cell is like 1,234, in which the mark could separate thousands."""
    return _GROUPED[mark].fullmatch(_normalized(cell)) is not None


def are_distinct_numbers(words: Sequence[str]) -> bool:
    """Say whether different words are different numbers, as 1.1 and 1.10 are not."""
    return len({parse_number(word, ".") for word in words}) == len(set(words))


def are_plain_numbers(words: Sequence[str]) -> bool:
    """Say whether nothing is lost by taking words as numbers, as the zeros of 007 would be."""
    return bool(words) and all(_PLAINLY_A_NUMBER.fullmatch(_normalized(word)) for word in words)
