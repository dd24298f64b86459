"""The base class of views."""

from typing import ClassVar

import numpy as np

from kmedist.kernels.views.scalings import NORMAL, STANDARD, FittedArrays, Landmarks, ScaledBlock

# Each view's class and scaling, by the view's name.
VIEWS: dict[str, tuple[type["View"], str]] = {}
_SCALING_WORDS = {STANDARD: "standardised values", NORMAL: "ranks"}


class View:
    """A scaling of the columns, features of each point, their weighted sum, and then a link.

    A subclass is registered once for each of its ``scalings``, as "<kind>_<scaling>". Stores name
    their views, so a released one never changes: a better one takes a new kind.

    Links scale their results so that very different bags lie about 1 apart.
    """

    kind: ClassVar[str]
    # What it sees in a bag, in plain words.
    sees: ClassVar[str]

    def __init_subclass__(cls, kind: str, scalings: tuple[str, ...] = (STANDARD, NORMAL)) -> None:
        cls.kind = kind
        for scaling in scalings:
            VIEWS[f"{kind}_{scaling}"] = (cls, scaling)

    def __init__(self, scaling: str, arrays: FittedArrays) -> None:
        self.scaling = scaling
        self.name = f"{self.kind}_{scaling}"
        self.arrays = arrays
        self.landmarks = Landmarks.of(scaling, arrays)
        self.n_columns = self.landmarks.points.shape[1]

    @property
    def description(self) -> str:
        return f"{self.sees} ({_SCALING_WORDS[self.scaling]})"

    @property
    def suits_data(self) -> bool:
        return True

    def fit(self) -> FittedArrays:
        """Any arrays that it needs beside the scalings'. Their names begin with its own."""
        return {}

    @property
    def sum_width(self) -> int:
        raise NotImplementedError

    @property
    def width(self) -> int:
        """The number of columns that ``link`` gives."""
        return self.sum_width

    def sums(self, block: ScaledBlock) -> np.ndarray:
        """Σ w · features over each bag or part of a bag, as (bags, ``sum_width``)."""
        raise NotImplementedError

    def link(self, sums: np.ndarray) -> np.ndarray:
        """Whole bags' embeddings, from their sums."""
        raise NotImplementedError

    def pull_back(self, sums: np.ndarray, gradients: np.ndarray) -> np.ndarray:
        """Turn each bag's gradient by its embedding into the gradient by its sums."""
        raise NotImplementedError
