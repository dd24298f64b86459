import numpy as np
import pytest

from kmedist.compute.graphs import in_row_blocks, row_bounds
from kmedist.data.runs import RunPlan


@pytest.mark.parametrize("seed", range(8))
def test_runs_are_laid_end_to_end_whatever_the_chunks_and_blocks(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(200, 2))
    source = in_row_blocks(values, int(rng.integers(5, 80)))
    sizes = rng.integers(0, 60, 12) * (rng.random(12) < 0.8)
    starts = rng.integers(0, 200 - sizes + 1)
    blocks = np.sort(np.r_[0, rng.integers(0, sizes.sum(), 4), 0, sizes.sum()])

    gathered = RunPlan.from_runs(starts, sizes, row_bounds(source), blocks).gather(source)

    runs = [values[start : start + size] for start, size in zip(starts, sizes, strict=True)]
    assert gathered.chunks[0] == tuple(np.diff(blocks))
    np.testing.assert_array_equal(gathered.compute(), np.concatenate(runs))
