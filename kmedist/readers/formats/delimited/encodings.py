"""Telling the character encoding of text."""

import codecs

from kmedist.errors import DataError


def wide_encoding(start: bytes, declared: str | None) -> str | None:
    """A file's encoding, if it is one whose bytes cannot be cut into lines as they are."""
    if declared is not None:
        is_narrow = declared in ("utf-8", "ascii") or declared.startswith(("cp125", "iso8859"))
        return None if is_narrow else declared
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no byte-order mark, UTF-16 shows as a zero in every other byte.
    even_zeros = start[::2].count(0)
    odd_zeros = start[1::2].count(0)
    if 4 * abs(even_zeros - odd_zeros) <= len(start):
        return None
    return "utf-16-be" if even_zeros > odd_zeros else "utf-16-le"


def decoded(content: bytes, encoding: str | None, name: str) -> str:
    """Decode text. Without an encoding, what is not UTF-8 is taken for Windows-1252."""
    for candidate in [encoding] if encoding else ["utf-8", "cp1252"]:
        try:
            return content.decode(candidate)
        except UnicodeError:
            continue
    raise DataError(
        f"{name} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}, nor of any other "
        "known format. If it is text, name its encoding (--encoding)."
    )
