"""Values that are infinite, and columns that are empty, on either side of a comparison."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest

import kmedist as km

N_ROWS = 200
EVERY_FIFTH = np.arange(N_ROWS) % 5 == 0
ALL = np.ones(N_ROWS, bool)
CHANGES = {
    "some infinite": (EVERY_FIFTH, np.inf),
    "some negative infinite": (EVERY_FIFTH, -np.inf),
    "all infinite": (ALL, np.inf),
    "all empty": (ALL, np.nan),
}


def table(seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"delay": rng.exponential(10, N_ROWS), "price": rng.normal(size=N_ROWS)})


def assert_share_missing(plain, changed, is_first, column, share):
    sides = (changed, plain) if is_first else (plain, changed)
    result = km.compare(*sides, n_permutations=99)
    [found] = result.changed_columns.to_dict("records")
    assert (found["column"], found["measure"]) == (column, "share missing")
    assert found["effect"] == pytest.approx(-share if is_first else share)
    return result


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("form", [np.asarray, da.from_array])
def test_in_arrays_they_are_gaps(form, change, is_first):
    rows, value = CHANGES[change]
    changed = table(1).to_numpy().copy()
    changed[rows, 1] = value
    plain = table(0).to_numpy()
    result = assert_share_missing(form(plain), form(changed), is_first, "column 1", rows.mean())
    if not rows.all():
        assert (result.assign(form(changed))["region"] == 1).tolist() == rows.tolist()
