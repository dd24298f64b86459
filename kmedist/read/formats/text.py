"""Delimited text, such as CSV. Its steps are in ``delimited/``, which workbooks share."""

import codecs
from dataclasses import dataclass, replace
from itertools import pairwise

from kmedist.read import limits
from kmedist.read.files import PART_NAME, File
from kmedist.read.formats.base import FileFormat, Probe
from kmedist.read.formats.delimited.cuts import (
    HEAD_BYTES,
    cuts_by_jumping,
    cuts_by_reading,
    last_line_end,
    last_record_end,
    read_head,
)
from kmedist.read.formats.delimited.dialect import sniff
from kmedist.read.formats.delimited.encodings import decoded, wide_encoding
from kmedist.read.formats.delimited.footer import find_footer
from kmedist.read.formats.delimited.parts import TextPart, text_sheet
from kmedist.read.options import DIALECT_OPTIONS, ReadOptions
from kmedist.read.sheets import Part, Sheet
from kmedist.read.streams import Stream, read_range


@dataclass
class FilePart(TextPart):
    """Bytes ``start:stop`` of a text file, counted after any recoding from ``recode`` to UTF-8."""

    file: File
    recode: str | None
    start: int
    stop: int

    def __post_init__(self) -> None:
        self.n_bytes = self.stop - self.start

    def content(self) -> bytes:
        return read_range(self.file, self.start, self.stop, self.recode)

    def head(self) -> Part:
        most = max(4 * HEAD_BYTES, 200 * len(self.dialect.columns))
        if self.n_bytes <= most:
            return self
        content = read_range(self.file, self.start, self.start + most, self.recode)
        end = last_record_end(content, most)
        return replace(self, stop=self.start + end) if end else self

    def lines_before(self) -> int:
        count = 0
        last_byte = b""
        with Stream(self.file, self.recode) as stream:
            while content := stream.read(min(limits.PART_BYTES, self.start - stream.position)):
                count += content.count(b"\n") + content.count(b"\r")
                count -= (last_byte + content).count(b"\r\n")
                last_byte = content[-1:]
        return count


def _open(probe: Probe, options: ReadOptions) -> list[Sheet]:
    """Work out the dialect from the first lines, and cut the rest into parts of whole records."""
    file = probe.file
    recode = wide_encoding(probe.magic[:200], options.encoding)
    encoding = "utf-8" if recode else options.encoding
    with Stream(file, recode) as stream:
        head, is_whole = read_head(stream)
        if not head.strip() and PART_NAME.search(file.relative):
            return [Sheet(file.name, (), [])]
        bom_bytes = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        sample = head[bom_bytes : len(head) if is_whole else last_line_end(head)]
        dialect = sniff(decoded(sample, encoding, file.name), file.name, options)
        skipped_lines = sample.splitlines(keepends=True)[: dialect.first_line]
        start = bom_bytes + sum(map(len, skipped_lines))
        jumps = stream.can_jump and not options.scan_text and not is_whole
        if jumps:
            cuts, tail = cuts_by_jumping(stream, start)
        else:
            cuts, tail = cuts_by_reading(stream, head, start)
    last_part_bytes = cuts[-1] - cuts[-2]
    tail = tail[max(0, len(tail) - last_part_bytes) :]
    footer_bytes, doubts = find_footer(tail, dialect, encoding, file.name)
    cuts[-1] -= footer_bytes
    is_blind = jumps and len(cuts) > 2
    parts: list[Part] = [
        FilePart(file.name, dialect, encoding, is_blind, file, recode, low, high)
        for low, high in pairwise(cuts)
        if high > low
    ]
    return [text_sheet(file.name, dialect, parts, doubts, options)]


FORMAT = FileFormat(
    name="text",
    extensions=("csv", "tsv", "tab", "dat", "data", "txt"),
    # Text has no mark, so it takes any file that no other format recognises.
    recognises=lambda probe: True,
    open=_open,
    options=DIALECT_OPTIONS,
)
