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


def saved(frame, path):
    if path.suffix == ".frame":
        return frame
    if path.suffix == ".csv":
        frame.to_csv(path, index=False)
    else:
        frame.to_parquet(path)
    return path


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_in_frames_and_files_they_are_gaps(form, change, is_first, tmp_path):
    rows, value = CHANGES[change]
    changed = table(1)
    changed.loc[rows, "price"] = value
    plain = saved(table(0), tmp_path / f"plain.{form}")
    changed = saved(changed, tmp_path / f"changed.{form}")
    assert_share_missing(plain, changed, is_first, "price", rows.mean())


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("form", ["frame", "csv", "parquet"])
def test_a_column_of_text_may_be_empty_on_one_side(form, is_first, tmp_path):
    plain = saved(table(0).assign(kind=["a", "b"] * (N_ROWS // 2)), tmp_path / f"plain.{form}")
    changed = saved(table(1).assign(kind=None), tmp_path / f"changed.{form}")
    assert_share_missing(plain, changed, is_first, "kind", 1.0)


def test_a_column_that_is_empty_on_both_sides_is_no_finding():
    result = km.compare(table(0).assign(note=np.nan), table(1).assign(note=np.nan))
    assert result.changed_columns.empty
