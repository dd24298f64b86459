"""The loop behind the views of events: weighted sums of values with gaps, by bag and category."""

import numpy as np

from kmedist.loops.jit import loop
from kmedist.loops.tiles import loop_input


def ratio_sums(
    values: np.ndarray, weights: np.ndarray, slots: np.ndarray, n_slots: int
) -> np.ndarray:
    """Sum weight × value, and the weight, over each slot's rows, as (2, slots, fields).

    ``values`` are (fields, rows), and ``weights`` the same or (rows,). A row has no say where its
    value is NaN, or its slot is negative.
    """
    out = np.zeros((2, n_slots, len(values)))
    arrays = (loop_input(np.atleast_2d(each), np.float64) for each in (values, weights))
    _ratio_sums(*arrays, loop_input(slots, np.int64), out)
    return out


@loop
def _ratio_sums(
    values: np.ndarray, weights: np.ndarray, slots: np.ndarray, out: np.ndarray
) -> None:
    for field in range(len(values)):
        own = weights[min(field, len(weights) - 1)]
        for row in range(len(slots)):
            value = values[field, row]
            if slots[row] >= 0 and not np.isnan(value):
                slot = np.uint64(slots[row])
                out[0, slot, field] += own[row] * value
                out[1, slot, field] += own[row]
