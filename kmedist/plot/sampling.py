"""The samples that stand for large data in a picture. Their seed is fixed."""

import numpy as np
from matplotlib.axes import Axes

from kmedist.compute.execution import compute
from kmedist.data.sampling import choose_bags
from kmedist.typing import Array


def sample_positions(
    count: int, most: int, ax: Axes | None = None, unit: str = "bags"
) -> np.ndarray:
    """Choose up to ``most`` of ``count`` positions, in order. ``ax`` says if some are left out."""
    if count > most and ax is not None:
        note = f"{most:,} of {count:,} {unit}"
        ax.set_title(note, loc="right", fontsize="small", color="#555555")
    return choose_bags(None, count, most, np.random.default_rng(0))


def sample_rows(values: Array, weights: "Array | None", most: int) -> tuple[np.ndarray, np.ndarray]:
    """Bring up to ``most`` rows of a table into memory, with their weights."""
    rows = sample_positions(len(values), most)
    if weights is None:
        return compute(values[rows]), np.ones(len(rows))
    return compute(values[rows]), compute(weights[rows])
