"""Which of the files in a folder, a glob or an archive are its data."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Sequence

from kmedist.errors import DataError, listing, warn
from kmedist.read.formats.registry import extension_of, format_by_extension, without_extension

# What systems and writers leave beside the data.
_HIDDEN = re.compile(
    r"\.|~\$|(__MACOSX|lost\+found)$"
    r"|_(SUCCESS|(common_|spark_)?metadata|(committed|started)[^.]*|temporary|change_data)$"
)
# Tables whose folders also hold files that are no longer part of them.
TABLE_LOGS = {"_delta_log": "Delta", ".hoodie": "Hudi"}
_LIKE_A_SIDE_FILE = re.compile(r"_(SUCCESS|metadata|common_metadata|committed|started|temporary)")
_NOTE = re.compile(r"(?i)read.?me|licen[cs]e")


def is_hidden(path: str, spelled: Sequence[str] = ()) -> bool:
    """Whether any part of a path is no data, unless the user has ``spelled`` that part out."""
    return any(_HIDDEN.match(part) for part in path.split("/") if part not in spelled)


def without_side_files(paths: list[str], source: str, spelled: Sequence[str] = ()) -> list[str]:
    """Leave out Parquet files below or with a name that begins with _, as Arrow and Spark do."""

    def is_aside(path: str) -> bool:
        parts = [part for part in path.split("/") if part not in spelled and "=" not in part]
        if is_parquet(path):
            return any(part.startswith("_") for part in parts)
        return any(map(_LIKE_A_SIDE_FILE.match, parts))

    aside = dict.fromkeys(filter(is_aside, paths))
    if len(aside) in (0, len(paths)):
        return paths
    warn(
        "files-left-out",
        f"In {source}, {listing(aside)} was left out, as a name that begins with _ marks no data. "
        "To read such files, list them.",
    )
    return [path for path in paths if path not in aside]


def refuse_logs_among(paths: Collection[str], source: str) -> None:
    """Refuse a folder or an archive whose listing shows a table's log."""
    for log in TABLE_LOGS:
        if any(f"/{log}/" in f"/{path}" for path in paths):
            raise refusal_of_logged_table(source, log)


def refusal_of_logged_table(source: str, log: str) -> DataError:
    return DataError(
        f"{source} is a {TABLE_LOGS[log]} table, of whose files only its log can tell the current "
        "ones. Export it as Parquet; or open it with its own library, and give that frame."
    )


def is_parquet(name: str) -> bool:
    return _kind_of_file(name) == "parquet"


def _kind_of_file(name: str) -> str | None:
    """The name of a file's format. A .txt file is a kind apart, since it is often a note."""
    if extension_of(name) == "txt":
        return "txt"
    file_format = format_by_extension(name)
    return None if file_format is None else file_format.name


def _may_be_data(name: str) -> bool:
    """Whether a name has no extension that tells its kind, as part-0000 and tube.001 have none."""
    return not posixpath.splitext(name)[1].strip(".0123456789")


def _stem(name: str) -> str:
    return without_extension(posixpath.basename(name))


def data_among(
    names: list[str], folder: str, ignoring: Sequence[str], labelled: Collection[str] = ()
) -> list[str]:
    """Give the files of the commonest format, and any ``labelled`` sample's only file.

    Notes lose a tie between formats, and then other text does.
    """
    kinds = {
        name: _kind_of_file(name) for name in names if posixpath.basename(name) not in ignoring
    }
    counts = Counter(kind for kind in kinds.values() if kind is not None)
    if not counts:
        present = listing(map(posixpath.basename, kinds)) or "none"
        raise DataError(
            f"{folder} holds no file of a known format (it has {present}). "
            "To read files whatever their extension, give a glob such as 'folder/*'."
        )
    chosen = max(counts, key=lambda kind: (counts[kind], kind != "txt", kind != "text"))
    stems = {_stem(name) for name, kind in kinds.items() if kind == chosen}
    for name, kind in kinds.items():
        is_labelled = _stem(name) in labelled or posixpath.basename(name) in labelled
        if kind and is_labelled and _stem(name) not in stems:
            kinds[name] = chosen
    left_out = [
        posixpath.basename(name)
        for name, kind in kinds.items()
        if kind != chosen
        and (kind or _may_be_data(name))
        and not _NOTE.search(posixpath.basename(name))
    ]
    if left_out:
        warn(
            "files-left-out",
            f"Most files in {folder} are of another format than {listing(left_out)}, which were "
            "left out. To choose the files yourself, give a glob.",
        )
    return [
        name
        for name, kind in kinds.items()
        if kind == chosen and not re.search(r"(?i)/readme\.txt$", name)
    ]
