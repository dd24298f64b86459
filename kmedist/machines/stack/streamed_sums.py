"""The members' sums over very many bags: one task for each block, in waves that can be resumed."""

from functools import cache

import dask.array as da
import numpy as np

from kmedist.compute.graphs import Graph, Key, add_task, row_key, unique_name
from kmedist.compute.progress import StageLike
from kmedist.machines.stack.design import Examples
from kmedist.machines.stack.members import Member, block_sums
from kmedist.solvers.ridge import RidgeSums
from kmedist.store.checkpoints import resumable_sum

_N_FIELDS = 5


def streamed_sums(
    graph: Graph,
    values: da.Array,
    block_keys: list[Key],
    members: dict[Key, slice],
    cells: list[int],
    stage: StageLike,
    identity: object,
) -> list[dict[int, RidgeSums]]:
    """Each member's sums for each cell. ``members`` has the columns that each one reads."""
    name = unique_name("sums")
    options = {"columns": list(members.values()), "cells": cells}
    terms = [
        add_task(graph, (name, i), _block_arrays, row_key(values, i), key, *members, **options)
        for i, key in enumerate(block_keys)
    ]
    arrays = resumable_sum(graph, terms, stage, identity)
    sums = (_unpacked(*arrays[at : at + _N_FIELDS]) for at in range(0, len(arrays), _N_FIELDS))
    return [{cell: next(sums) for cell in cells} for _ in members]


def _block_arrays(
    embeddings: np.ndarray,
    block: tuple[Examples, np.ndarray],
    *members: Member,
    columns: list[slice],
    cells: list[int],
) -> list[np.ndarray]:
    """The fields of every member's sums for every cell. A cell that is not here has zeros."""
    arrays: list[np.ndarray] = []
    for member, its_columns in zip(members, columns, strict=True):
        sums = block_sums(member, embeddings, block, its_columns)
        for cell in cells:
            arrays += _packed(sums[cell]) if cell in sums else [np.zeros(())] * _N_FIELDS
    return arrays


@cache
def _upper_triangle(width: int) -> np.ndarray:
    return np.triu(np.ones((width, width), bool))


def _packed(sums: RidgeSums) -> list[np.ndarray]:
    """Its fields, with only one triangle of the square."""
    return [np.array(sums.weight), sums.x, sums.y, sums.xx[_upper_triangle(len(sums.x))], sums.xy]


def _unpacked(
    weight: np.ndarray, x: np.ndarray, y: np.ndarray, triangle: np.ndarray, xy: np.ndarray
) -> RidgeSums:
    xx = np.empty((len(x), len(x)))
    xx[_upper_triangle(len(x))] = xx.T[_upper_triangle(len(x))] = triangle
    return RidgeSums(float(weight), x, y, xx, xy)
