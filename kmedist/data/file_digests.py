"""Recognising the files that a store has already, by their rows, whatever their names and order.

A frame counts as one file.
"""

import hashlib
import io
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

import dask.array as da
import numpy as np
from pandas.util import hash_array
from xopen import xopen

from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import (
    Graph,
    add_task,
    array_of,
    graph_of,
    in_row_blocks,
    row_bounds,
    row_key,
    unique_name,
)
from kmedist.data.points import cut_bags, offsets_of
from kmedist.errors import DataError
from kmedist.hashing import fingerprint
from kmedist.store.generation import Generation
from kmedist.store.location import Location, storage_errors

if TYPE_CHECKING:
    from kmedist.data.distributions import Distributions

# The stored array, which has a row for each file: the fields of a ``FileDigest``, in order.
DIGESTS = "file_digests"
_N_SAMPLED = 64
# Where a column that tells events apart may not be stored, so many rows may be equal by chance.
_CHANCE_SHARE = 0.1
_CHANCE_ROWS = 2


class FileDigest(NamedTuple):
    """What is kept of one file. All but ``n_rows`` are 64-bit hashes.

    ``total`` is the sum of the rows' hashes, and ``sample`` the least of those. ``checksum`` is
    that of the file's bytes if some of its columns are not stored, and otherwise 0.
    """

    path: int
    checksum: int
    n_rows: int
    total: int
    sample: np.ndarray

    def has_rows_of(self, other: "FileDigest") -> bool:
        # Equal rows may be different events, as when one month's bills equal the last's.
        differs = self.checksum and other.checksum and self.checksum != other.checksum
        return (self.n_rows, self.total) == (other.n_rows, other.total) and not differs


def digests_in(part: Generation) -> list[FileDigest]:
    """Read the digests of one part's files. A part that cannot grow has none."""
    if DIGESTS not in part.arrays:
        return []
    rows = part.arrays[DIGESTS].read()
    return [FileDigest._make([*row[:4].tolist(), row[4:][row[4:] > 0]]) for row in rows]


def as_array(digests: Sequence[FileDigest]) -> np.ndarray:
    """Lay digests out for a store. Short samples are padded with zeros."""
    rows = np.zeros((len(digests), 4 + _N_SAMPLED), np.uint64)
    for row, digest in zip(rows, digests, strict=True):
        row[:4] = np.array(digest[:4], np.uint64)
        row[4 : 4 + len(digest.sample)] = digest.sample
    return rows


@dataclass(frozen=True, eq=False)
class FileRows:
    """The rows of some bags, bag after bag, in arrays with ``source_rows`` and equal blocks."""

    bags: "Distributions"
    arrays: Mapping[str, da.Array]

    @classmethod
    def from_bags(cls, bags: "Distributions") -> "FileRows":
        names = sorted({*bags.points.arrays, "source_rows"})
        return cls(bags, {name: in_row_blocks(bags.gather(name), bags.task_rows) for name in names})

    @property
    def _names(self) -> list[str]:
        return [name for name, _ in self.bags.points.files]

    @property
    def _file_bounds(self) -> np.ndarray:
        return offsets_of(np.array([count for _, count in self.bags.points.files]))

    def _blocks(self) -> Iterator[tuple[int, slice, np.ndarray]]:
        """Yield each block's number, its bags, and how many rows each has there."""
        bags = self.bags
        bounds = row_bounds(self.arrays["source_rows"])
        pieces = cut_bags(bags.offsets[:-1], bags.sizes, bounds, np.zeros(0, np.int64), 2**62)
        return ((block, own, sizes) for block, own, _, sizes in pieces)

    def digests(self) -> list[FileDigest]:
        """Make each file's digest, in one pass."""
        return self._digests_and_hits(np.zeros(0, np.uint64))[0]

    def _digests_and_hits(self, wanted: np.ndarray) -> tuple[list[FileDigest], list[np.ndarray]]:
        """Make each file's digest, and find which of some hashes its rows have."""
        names = ["source_rows", *sorted(self.arrays.keys() - {"source_rows"})]
        graph = graph_of(*self.arrays.values())
        task = unique_name("digest")
        id_hashes = hash_array(self.bags.ids.astype(str).astype(object), categorize=False)
        shared = {"file_bounds": self._file_bounds, "wanted": wanted}
        keys = []
        for block, own, sizes in self._blocks():
            inputs = [row_key(self.arrays[name], block) for name in names]
            constants = shared | {"id_hashes": id_hashes[own], "sizes": sizes}
            keys.append(add_task(graph, (task, block), _tally_files, *inputs, **constants))
        tallies = [_Tally.from_hashes(wanted[:0], wanted)] * len(self._names)
        for found in run_graph(graph, keys, "Recognising rows"):
            for file, tally in found.items():
                tallies[file] = tallies[file].plus(tally)
        paths = map(_full_path, self._names)
        digests = [
            FileDigest(int(fingerprint(path)[:16], 16), checksum, *tally[:3])
            for path, checksum, tally in zip(paths, self._checksums(), tallies, strict=True)
        ]
        return digests, [tally.hits for tally in tallies]

    @property
    def _lacks_columns(self) -> bool:
        return bool((self.bags.summary or {}).get("left_out"))

    def _checksums(self) -> list[int]:
        """Hash each file's bytes, if its rows do not have all its columns."""
        urls = set(self.bags.points.input_paths if self._lacks_columns else ())
        paths = [_full_path(name) for name in self._names]
        graph: Graph = {}
        task = unique_name("checksum")
        readable = [path for path in paths if path in urls]
        keys = [add_task(graph, (task, i), _checksum, url=url) for i, url in enumerate(readable)]
        checksums = dict(zip(readable, run_graph(graph, keys), strict=True))
        # Workers need not see small files.
        checksums = {url: checksum or _checksum(url) for url, checksum in checksums.items()}
        return [checksums.get(path, 0) for path in paths]

    def find_stored(self, stored: Generation) -> tuple[np.ndarray, np.ndarray]:
        """Mark the files whose rows a store has, or an earlier file; and those with other rows.

        Refuse a file that has only some of the rows that were stored under its path.
        """
        known = [digest for part in stored.lineage for digest in digests_in(part)]
        latest = {digest.path: digest.sample for digest in known if digest.n_rows}
        by_total: dict[int, list[FileDigest]] = {}
        for digest in known:
            by_total.setdefault(digest.total, []).append(digest)
        wanted = np.concatenate([np.zeros(0, np.uint64), *latest.values()])
        digests, all_hits = self._digests_and_hits(wanted)
        is_stored = []
        for name, digest, hits in zip(self._names, digests, all_hits, strict=True):
            alike = by_total.setdefault(digest.total, [])
            is_stored.append(digest.n_rows > 0 and any(map(digest.has_rows_of, alike)))
            alike.append(digest)
            if not is_stored[-1] and digest.path in latest:
                self._refuse_overlap(name, np.isin(latest[digest.path], hits), stored)
        has_rows = np.array([digest.n_rows > 0 for digest in digests])
        return np.array(is_stored), has_rows & ~np.array(is_stored)

    def _refuse_overlap(self, name: str, recurs: np.ndarray, stored: Generation) -> None:
        """Refuse a file in which more of the sampled earlier rows recur than chance explains."""
        is_whole_file = bool(self.bags.points.input_paths) and not self._lacks_columns
        tolerated = 0 if is_whole_file else max(_CHANCE_ROWS, _CHANCE_SHARE * len(recurs))
        if recurs.all() or recurs.sum() > tolerated:
            raise DataError(
                f"{name} has changed since it went into {stored.store}, but still has about "
                f"{recurs.mean():.0%} of its earlier rows, which would count twice. Append a file "
                "of the new rows alone, or make the store again (--overwrite). If all its rows are "
                "new events, put them in a file of another name."
            )

    def without_files(self, is_dropped: np.ndarray) -> "Distributions":
        """Leave out the rows of some files, lazily, and the bags that have no others."""
        bags = self.bags
        graph = graph_of(*self.arrays.values())
        task = unique_name("new-rows")
        bounds = self._file_bounds
        files = {"file_bounds": bounds, "is_dropped": is_dropped}
        counted = [self.arrays[name] for name in ("source_rows", "weights") if name in self.arrays]
        blocks = list(self._blocks())
        keys = []
        for block, _, sizes in blocks:
            inputs = [row_key(array, block) for array in counted]
            keys.append(add_task(graph, (task, block), _count_kept, *inputs, sizes=sizes, **files))
        counts = np.zeros((2, len(bags)))
        block_sizes = {}
        for (block, own, _), found in zip(blocks, run_graph(graph, keys, "Counting"), strict=True):
            counts[:, own] += found
            if found[0].any():
                block_sizes[block] = int(found[0].sum())

        arrays = {name: self._kept(name, block_sizes, files) for name in self.arrays}
        kept_files = tuple(
            file for file, drop in zip(bags.points.files, is_dropped, strict=True) if not drop
        )
        points = replace(bags.points, arrays=arrays, files=kept_files, identity=None)
        left = np.flatnonzero(counts[0])
        sizes, totals = counts[:, left]
        if not totals.all():
            raise DataError(
                f"The new rows of bag {str(bags.ids[left[totals.argmin()]])!r} have no weight. "
                "Leave them out, or mend their weights."
            )
        remaining = bags.take(left).with_rows(points, offsets_of(sizes.astype(np.int64)))
        return remaining.with_weight_totals(totals)

    def _kept(
        self, name: str, block_sizes: dict[int, int], files: dict[str, np.ndarray]
    ) -> da.Array:
        """Take one array's rows of the files that stay, from the blocks that have any."""
        array = self.arrays[name]
        source_rows = self.arrays["source_rows"]
        graph = graph_of(array, source_rows)
        task = unique_name("kept-rows")
        take = _renumber_kept if name == "source_rows" else _take_kept
        for position, block in enumerate(block_sizes):
            key = (task, position, *(0,) * (array.ndim - 1))
            add_task(graph, key, take, row_key(array, block), row_key(source_rows, block), **files)
        return array_of(graph, task, (list(block_sizes.values()), *array.chunks[1:]), array.dtype)


def _full_path(name: str) -> str:
    return os.path.abspath(name) if os.path.exists(name) else name


class _Unnamed(io.RawIOBase):
    """A file without its name, whose extension xopen would trust more than its content."""

    def __init__(self, file: io.BufferedIOBase) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(buffer)


def _checksum(url: str) -> int:
    """Hash a file's bytes, as they were before any compression. What is no file here gives 0."""
    location = Location(url)
    filesystem, path = location.filesystem()
    digest = hashlib.sha256()
    with storage_errors(location):
        if not filesystem.isfile(path):
            return 0
        with (
            filesystem.open(path, "rb") as stored,
            xopen(io.BufferedReader(_Unnamed(stored)), "rb", threads=0) as stream,
        ):
            while content := stream.read(2**22):
                digest.update(content)
    return int(digest.hexdigest()[:16], 16)


# Tasks


class _Tally(NamedTuple):
    """The last fields of a ``FileDigest`` for some of a file's rows, and the wanted hashes."""

    n_rows: int
    total: int
    sample: np.ndarray
    hits: np.ndarray

    @classmethod
    def from_hashes(cls, hashes: np.ndarray, wanted: np.ndarray) -> "_Tally":
        ordered = np.sort(hashes)
        is_first = np.ones(len(ordered), bool)
        is_first[1:] = ordered[1:] > ordered[:-1]
        distinct = ordered[is_first]
        hits = wanted[np.searchsorted(distinct, wanted, "right") > distinct.searchsorted(wanted)]
        return cls(len(hashes), int(hashes.sum()), distinct[:_N_SAMPLED].copy(), hits)

    def plus(self, other: "_Tally") -> "_Tally":
        return _Tally(
            self.n_rows + other.n_rows,
            (self.total + other.total) % 2**64,
            np.union1d(self.sample, other.sample)[:_N_SAMPLED],
            np.union1d(self.hits, other.hits),
        )


def _tally_files(
    source_rows: np.ndarray,
    *arrays: np.ndarray,
    id_hashes: np.ndarray,
    sizes: np.ndarray,
    file_bounds: np.ndarray,
    wanted: np.ndarray,
) -> dict[int, _Tally]:
    """Hash each row of a block with its bag's id, and tally the hashes by file."""
    hashes = np.repeat(id_hashes, sizes)
    for array in arrays:
        hashes = hash_array(hashes + _row_hashes(array))
    files = _file_of(source_rows, file_bounds)
    order = np.argsort(files, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(files[order])) + 1)
    return {int(files[rows[0]]): _Tally.from_hashes(hashes[rows], wanted) for rows in groups}


def _row_hashes(array: np.ndarray) -> np.ndarray:
    """Hash rows at full precision: as float32, the times of two events may be equal."""
    if array.dtype.kind in "OUT":
        return hash_array(array.astype(object))
    # Adding zero gives its two forms one.
    values = np.add(array, 0.0, dtype=np.float64).reshape(len(array), -1)
    values[np.isnan(values)] = np.nan
    factors = hash_array(np.arange(1, values.shape[1] + 1)) | np.uint64(1)
    return hash_array(values.ravel()).reshape(values.shape) @ factors


def _file_of(source_rows: np.ndarray, file_bounds: np.ndarray) -> np.ndarray:
    return np.searchsorted(file_bounds, source_rows, side="right") - 1


def _take_kept(
    rows: np.ndarray, source_rows: np.ndarray, file_bounds: np.ndarray, is_dropped: np.ndarray
) -> np.ndarray:
    return rows[~is_dropped[_file_of(source_rows, file_bounds)]]


def _renumber_kept(
    rows: np.ndarray, source_rows: np.ndarray, file_bounds: np.ndarray, is_dropped: np.ndarray
) -> np.ndarray:
    """Take the source rows that stay, counting them through the files that stay."""
    kept = _take_kept(rows, source_rows, file_bounds, is_dropped)
    return kept - np.cumsum(np.diff(file_bounds) * is_dropped)[_file_of(kept, file_bounds)]


def _count_kept(
    source_rows: np.ndarray,
    weights: np.ndarray | float = 1.0,
    *,
    sizes: np.ndarray,
    file_bounds: np.ndarray,
    is_dropped: np.ndarray,
) -> np.ndarray:
    """Count each bag's rows that stay, and sum their weights, as (2, bags)."""
    is_kept = ~is_dropped[_file_of(source_rows, file_bounds)]
    values = np.array([is_kept, is_kept * weights], np.float64)
    return np.add.reduceat(values, offsets_of(sizes)[:-1], axis=1)
