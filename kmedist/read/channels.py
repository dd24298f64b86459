"""Naming the channels of instrument files alike, where only some files name their stains."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from kmedist.read.names import Names
from kmedist.read.options import ReadOptions
from kmedist.read.sheets import Sheet


def share_channel_names(sheets: Sequence[Sheet], options: ReadOptions) -> None:
    """A channel goes by its own name if an option uses that, or if some file names no stain.

    An option that names the stain gives that name to the files which have none. A stain that
    moves between channels keeps its name.
    """
    spellings: dict[str, set[str]] = defaultdict(set)
    for channels, columns in {(sheet.channels, sheet.columns) for sheet in sheets}:
        for channel, column in zip(channels, columns, strict=False):
            spellings[channel].add(column)
    if not spellings:
        return
    entries = [*(options.columns or ()), *(options.exclude or ()), *(options.keep or ())]
    entries += [*(options.categorical or ()), *(options.transform or ())]
    mentioned = Names(name for entry in entries for name in (entry, *entry.split(",")))
    n_channels = Counter(name for names in spellings.values() for name in names)
    shared = {}
    for channel, names in spellings.items():
        stains = names - {channel}
        has_moved = any(n_channels[stain] > 1 for stain in stains)
        if channel in names and len(stains) == 1 and not has_moved:
            [stain] = stains
            shared[channel] = stain if mentioned.find(stain) else channel
        elif channel not in n_channels and mentioned.find(channel):
            shared[channel] = channel
    for sheet in sheets:
        pairs = zip(sheet.channels, sheet.columns, strict=False)
        renamed = {column: shared.get(channel, column) for channel, column in pairs}
        if any(old != new for old, new in renamed.items()):
            sheet.columns = tuple(renamed[name] for name in sheet.columns)
            sheet.passive = {renamed[name]: reason for name, reason in sheet.passive.items()}
            sheet.notes.append("Some channels go by one name in all files, whatever their stains.")
