"""An AnnData as a table: the columns of one matrix, and beside them those of ``obs``."""

from collections.abc import Iterable, Mapping, Sequence

from kmedist.errors import DataError, listing
from kmedist.read.names import column_names
from kmedist.read.sheets import Part, Sheet

IN_OBS = "in obs"


def matrix_path(has_x: bool, others: Mapping[str, Iterable[str]], entry: str, name: str) -> str:
    """Where the matrix is that ``entry`` names. ``others`` has the keys of layers and of obsm."""
    paths = {"X": "X"} if has_x else {}
    for group, keys in others.items():
        for key in keys:
            paths[key] = paths[f"{group}/{key}"] = f"{group}/{key}"
    if entry not in paths:
        raise DataError(
            f"{name} has no matrix {entry!r}. Choose among "
            f"{listing(dict.fromkeys(paths.values()))} with entry= (--entry)."
        )
    return paths[entry]


def obsm_names(path: str, width: int) -> list[str]:
    return [f"{path.removeprefix('obsm/')}_{j + 1}" for j in range(width)]


def cell_sheet(name: str, genes: Sequence[str], obs: Sequence[str], parts: list[Part]) -> Sheet:
    """A column of ``obs`` whose name is taken gains a prefix."""
    names = list(genes)
    taken = set(names)
    for key in obs:
        names.append(f"obs/{key}" if key in taken else key)
        taken.add(key)
    columns = column_names(names)
    return Sheet(name, columns, parts, passive=dict.fromkeys(columns[len(genes) :], IN_OBS))
