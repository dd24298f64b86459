"""Numbers, and their absence, as people write them."""

import re
from collections.abc import Iterable, Sequence

MISSING = frozenset(
    spelling
    for word in (
        "NA",
        "N/A",
        "NaN",
        "-nan",
        "Null",
        "None",
        "<NA>",
        "#N/A",
        "#DIV/0!",
        "#VALUE!",
        "#NUM!",
        "#REF!",
    )
    for spelling in (word, word.lower(), word.upper())
) | {"", "-", "–", "—", "?", ".", "n.a.", "#NAME?", "#NULL!", "\\N"}
# Those that mean the same in a column of text.
MISSING_WORDS = ("NA", "N/A", "n/a", "NaN", "nan", "NULL", "<NA>", "#N/A")

_PLAINLY_A_NUMBER = re.compile(
    r"[-+]?((0|[1-9]\d{0,14}|[1-9]\d{0,2}([.,' ]\d{3}){1,4})([.,]\d*)?|[.,]\d+)([eE][-+]?\d+)?( ?%)?"
)
_WHOLE_FLOAT = re.compile(r"-?(0|[1-9]\d{0,14})\.0+|-?\d\.\d+e\+0\d")
_PLAIN = str.maketrans("０１２３４５６７８９．，＋－−–\u00a0\u202f\u2009’", "0123456789.,+---   '")
_SIGNED = re.compile(r"\((?P<bracketed>.+)\)|(?P<trailing>.*\d)-")
_INFINITE = re.compile(r"[-+]?inf(inity)?", re.IGNORECASE)
_LOOKS_NUMERIC = re.compile(
    r"[<>~$€£¥(]?[-+]?[$€£¥]? ?[.,]?\d+([.,' ]\d{3})*([.,]\d*)?([eEdD][-+]?\d+)?[)-]? ?[%$€£¥]?"
)
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}") for mark in ".,"}
_NUMBER = {
    point: re.compile(
        rf"(?P<sign>[-+]?)(?P<whole>\d*|[1-9]\d{{0,2}}(?P<gap>[{other}' ])\d{{3}}(?:(?P=gap)\d{{3}})*)"
        rf"(?:[{point}](?P<fraction>\d*))?(?:[eE](?P<power>[-+]?\d+)|[dD](?P<fortran>[-+]\d+))?(?P<percent> ?%)?",
        re.ASCII,
    )
    for point, other in (".,", ",.")
}
_LONGEST_NUMBER = 400


class AmbiguousNumberError(ValueError):
    """Its mark could be a decimal one or a thousands separator."""


def missing_words(
    na_values: Sequence[str] | None, usual: Sequence[str] = MISSING_WORDS
) -> Sequence[str]:
    """What means "missing" in text. An empty entry in ``na_values`` sets the usual spellings aside."""
    if na_values is None:
        return usual
    return [*na_values, *usual] if na_values and all(na_values) else na_values


def without_zero_fraction(word: str) -> str:
    """7 for 7.0, as a code is written once it has passed through a column of floats."""
    return (
        str(int(float(word))) if _WHOLE_FLOAT.fullmatch(word) and float(word).is_integer() else word
    )


def _plain(cell: str) -> str:
    cell = cell.translate(_PLAIN).strip() if not cell.isascii() else cell.strip()
    if cell[-1:] in (")", "-") and (signed := _SIGNED.fullmatch(cell)):
        return f"-{signed['bracketed'] or signed['trailing']}"
    return cell


def looks_numeric(cell: str) -> bool:
    """Wider than what can be parsed, so that a column of such cells gives an error and is not taken for text."""
    return len(cell) < _LONGEST_NUMBER and bool(
        _LOOKS_NUMERIC.fullmatch(_plain(cell)) or _INFINITE.fullmatch(cell)
    )


def parse_number(cell: str, decimal: str | None) -> float | None:
    """None if it is not a number. ``decimal`` is None where the file has not shown which mark it uses."""
    cell = _plain(cell)
    if decimal is None and _GROUPED[","].fullmatch(cell):
        raise AmbiguousNumberError
    if _INFINITE.fullmatch(cell):
        return float(cell)
    found = _NUMBER[decimal or "."].fullmatch(cell)
    if not found or not (found["whole"] or found["fraction"]):
        return None
    whole = found["whole"].replace(found["gap"] or " ", "")
    number = float(
        f"{found['sign']}{whole}.{found['fraction'] or 0}e{found['power'] or found['fortran'] or 0}"
    )
    return number / 100 if found["percent"] else number


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that more cells need, or None. A cell such as 1,234 can be read either way, and has no say."""
    votes = {".": 0, ",": 0}
    for cell in cells:
        if "." in cell or "," in cell:
            readable = [mark for mark in votes if parse_number(cell, mark) is not None]
            if len(readable) == 1:
                votes[readable[0]] += 1
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def is_grouped(cell: str, mark: str) -> bool:
    return _GROUPED[mark].fullmatch(_plain(cell)) is not None


def are_plain_numbers(words: Sequence[str]) -> bool:
    """Whether nothing is lost by taking them as numbers, as the zeros of 007 or the last digits of a long id are."""
    return bool(words) and all(_PLAINLY_A_NUMBER.fullmatch(_plain(word)) for word in words)
