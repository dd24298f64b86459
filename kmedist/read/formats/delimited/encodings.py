"""Telling the character encoding of text.

charset-normalizer would do this in one call, but takes some short UTF-8 tables for Windows-1252.
"""

import codecs
import re

from kmedist.errors import DataError

# Letters and signs in UTF-8 that are no plausible text in Windows-1252.
_PLAINLY_UTF_8 = re.compile(
    rb"[\xc2\xc3][\x80-\xbf]|[\xc4-\xc8][\x80-\xbf][a-z]|\xe2[\x80\x82][\x80-\xbf]"
    rb"|([\xc4-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}){2}"
)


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
        except UnicodeDecodeError as error:
            if candidate == "utf-8" and not encoding and _PLAINLY_UTF_8.search(content):
                before = content[max(0, error.start - 30) : error.start].decode(errors="ignore")
                raise DataError(
                    f"{name} is UTF-8, but for a stray byte after {before!r}. Mend that character; "
                    "or, if the file has another encoding, name it (--encoding)."
                ) from None
    raise DataError(
        f"{name} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}, nor of any other "
        "known format. If it is text, name its encoding (--encoding)."
    )
