"""``Bags.thin``."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from tests.reference import random_bags, unpack


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("weighted", [False, True])
def test_each_bag_keeps_some_of_its_own_points_whatever_the_chunks(seed, weighted):
    bags = random_bags(seed, weighted=weighted, labels=np.arange(12))
    thinned = bags.thin(20)
    assert thinned.sizes.tolist() == np.minimum(bags.sizes, 20).tolist()
    assert thinned.labels.tolist() == list(range(12))
    for (points, weights), (kept, kept_weights) in zip(unpack(bags), unpack(thinned), strict=True):
        is_kept = np.isin(points[:, 0], kept[:, 0])
        np.testing.assert_array_equal(points[is_kept], kept)
        np.testing.assert_allclose(weights[is_kept] / weights[is_kept].sum(), kept_weights)
    lazy = random_bags(seed, weighted=weighted, chunked=True)
    np.testing.assert_array_equal(lazy.thin(20).samples, thinned.samples)
    rows = [7, 2, 7]
    np.testing.assert_array_equal(lazy[rows].thin(20).samples, thinned[rows].samples)
    assert not np.array_equal(bags.thin(20, random_state=1).samples, thinned.samples)


def test_every_point_is_as_likely():
    bags = km.Bags(np.tile(np.arange(3.0), 3000)[:, None], 3 * np.arange(3001))
    counts = np.bincount(bags.thin(2).samples[:, 0].astype(int))
    np.testing.assert_allclose(counts, 2000, atol=80)


def test_points_without_weight_are_never_drawn():
    bags = km.Bags(np.arange(100.0)[:, None], [0, 100], weights=np.arange(100) % 25 == 3)
    assert bags.thin(9)[0].ravel().tolist() == [3, 28, 53, 78]
    words = km.Bags.from_counts([[2, 0, 1, 4], [0, 5, 0, 0]], np.arange(4.0)[:, None])
    assert words.thin(2).sizes.tolist() == [2, 1]


def test_lazy_bags_stay_lazy(no_compute):
    bags = random_bags(0, chunked=True)
    with no_compute():
        assert bags.thin(5).sizes.max() == 5


def test_rows_stay_traced_and_a_model_thins_new_files(tmp_path):
    frame = pd.DataFrame({"bag": np.arange(240) % 12, "x": np.sin(np.arange(240))})
    frame.assign(line=np.arange(240) + 1, y=frame["bag"] % 2).to_csv(
        tmp_path / "c.csv", index=False
    )
    bags = km.read_bags(tmp_path / "c.csv", bag="bag", label="y", keep="line")
    bags.thin(5).save(tmp_path / "thin")
    with pytest.raises(km.KmedistError, match="overwrite"):
        bags.thin(5, random_state=1).save(tmp_path / "thin")
    stored = km.load(tmp_path / "thin")
    model = km.SMMClassifier().fit(stored)
    points = model.explain(stored).points
    assert points["row"].tolist() == points["line"].tolist()
    np.testing.assert_array_equal(
        km.read_bags(tmp_path / "c.csv", like=model).samples, stored.samples
    )


@pytest.mark.parametrize("size", [0, 2.5, None])
def test_a_bad_size_is_refused(size):
    with pytest.raises(km.KmedistError, match="size must be a whole number"):
        random_bags(0).thin(size)
