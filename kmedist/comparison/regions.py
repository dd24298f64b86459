"""Regions of the points' space, and giving points their regions."""

from dataclasses import dataclass

import numpy as np

from kmedist.comparison.cells import Cells
from kmedist.comparison.coding import Coding
from kmedist.comparison.rules import Condition
from kmedist.compute.execution import run_graph
from kmedist.compute.graphs import add_task, add_value, unique_name
from kmedist.compute.stage import Stage
from kmedist.data import Distributions
from kmedist.data.pieces import Chunk, Piece, rows_of
from kmedist.data.reduction import BagReduction, reduce_bags
from kmedist.kernels import Block
from kmedist.loops.codes import code_sums

# A mask of cells, or one condition on one column.
Region = np.ndarray | Condition


@dataclass(frozen=True, eq=False)
class Atlas:
    """Regions, which are numbered from 1. A point belongs to the first that holds it, or to 0."""

    coding: Coding
    cells: Cells
    regions: list[Region]

    def of_codes(self, codes: np.ndarray) -> np.ndarray:
        numbers = np.zeros(len(codes), np.int8)
        cells = None
        for number, region in reversed(list(enumerate(self.regions, 1))):
            if isinstance(region, Condition):
                numbers[region.holds(self.coding, codes)] = number
                continue
            if cells is None:
                cells = self.cells.of_points(self.coding.coordinates(codes))
            numbers[region[cells]] = number
        return numbers

    def shares(self, bags: Distributions) -> np.ndarray:
        """Each bag's share in each region, as (bags, regions)."""
        if not self.regions:
            return np.zeros((len(bags), 0))
        reduction = BagReduction(partial=self._sums, width=len(self.regions))
        return reduce_bags(bags, reduction).compute("Counting regions")

    def _sums(self, block: Block) -> np.ndarray:
        bounds = np.array([0, len(self.regions) + 1])
        sums = np.zeros((block.n_bags, bounds[1]))
        for bags, strip in self.coding.strips(block):
            numbers = self.of_codes(self.coding.codes(strip.points))
            sums[bags] += code_sums(numbers[:, None], bounds, strip.weights, strip.offsets)
        return sums[:, 1:]

    def of_points(self, bags: Distributions) -> np.ndarray:
        """The region of each of the bags' points. A Gaussian has that of its mean."""
        ordered, restore = bags.in_source_order()
        graph, pieces = ordered.cut()
        name = unique_name("regions")
        shared = add_value(graph, unique_name("atlas"), self)
        keys = [
            add_task(graph, (name, i), _regions_in_piece, shared, chunk, piece=piece)
            for i, (piece, chunk) in enumerate(pieces)
        ]
        numbers = np.concatenate(run_graph(graph, keys, Stage("Assigning", is_long=True)))
        return (
            numbers if restore is None else numbers[rows_of(ordered.offsets[restore], bags.sizes)]
        )


def _regions_in_piece(atlas: Atlas, chunk: Chunk, piece: Piece) -> np.ndarray:
    block = piece.block(chunk)
    points = Block(block.points, block.weights, block.offsets, words=block.words)
    strips = atlas.coding.strips(points)
    return np.concatenate([atlas.of_codes(atlas.coding.codes(strip.points)) for _, strip in strips])
