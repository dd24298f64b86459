"""Values stay with their bag and column, and new data is filled in as the earlier data was."""

import numpy as np
import pandas as pd
import pytest

import kmedist as km

POINTS = np.zeros((3, 5, 2))
TRAINING = pd.DataFrame({"bag": list("aabb"), "x": [0, 1, 5, np.nan], "z": [1.0, 2, 3, 4]})


@pytest.mark.parametrize("ids", [["a", "b", "c"], [10, 20, 30]])
@pytest.mark.parametrize("order", [[2, 1, 0], [1, 2, 0]])
def test_frames_and_series_go_by_id(ids, order):
    people = pd.DataFrame({"age": [1, 2, 3]}, index=ids).iloc[order]
    fields = dict.fromkeys(("labels", "groups", "bag_weights"), people.age)
    for meta in (people, people.age, {"age": people.age}):
        bags = km.Bags.from_arrays(POINTS, ids=ids, meta=meta, **fields)
        for values in (bags.meta.age, bags.labels, bags.groups, bags.bag_weights):
            assert values.tolist() == [1, 2, 3]


def test_an_index_that_is_no_ids_goes_by_position():
    ages = pd.Series([1, 2, 3], index=[2, 0, 1], name="age")
    for ids in (None, [1, 2, 3], ["a", "b", "c"]):
        assert km.Bags.from_arrays(POINTS, ids=ids, meta=ages).meta.age.tolist() == [1, 2, 3]


@pytest.mark.parametrize(("index", "problem"), [("cbx", "lacks 'a'"), ("cbaa", "repeats 'a'")])
@pytest.mark.parametrize("name", ["labels", "meta"])
def test_an_index_that_half_fits_is_refused(index, problem, name):
    with pytest.raises(km.KmedistError, match=problem):
        km.Bags.from_arrays(POINTS, ids=list("abc"), **{name: pd.Series(1, index=list(index))})


def test_variances_go_by_column_name():
    means, variances = (
        pd.DataFrame({"u": [0.0], "v": [0.0]}),
        pd.DataFrame({"v": [2.0], "u": [1.0]}),
    )
    assert km.Gaussians(means, variances).covariances.tolist() == [[1, 2]]


@pytest.mark.parametrize("transform", [None, "arcsinh:2"])
@pytest.mark.parametrize("stored", [False, True])
def test_gaps_get_the_training_means(transform, stored, tmp_path):
    model = km.MeanEmbedding("linear").fit(
        km.read_bags(TRAINING, bag="bag", missing="impute", transform=transform)
    )
    new = pd.DataFrame({"bag": list("eeff"), "x": [np.nan, 1, 100, 100], "z": [7, 7, np.nan, 9]})
    bags = km.read_bags(new, bag="bag", missing="impute")
    if stored:
        bags.save(tmp_path / "new")
        bags = km.load(tmp_path / "new")
    scale = (lambda values: np.arcsinh(values / 2)) if transform else (lambda values: values)
    filled = scale(new[["x", "z"]]).fillna(scale(TRAINING[["x", "z"]]).mean())
    np.testing.assert_allclose(model.transform(bags), filled.groupby(new.bag).mean(), rtol=1e-6)


def test_gaps_that_cannot_be_found_again_are_refused():
    model = km.MeanEmbedding("linear").fit(km.read_bags(TRAINING, bag="bag", missing="impute"))
    new = pd.DataFrame({"bag": list("eeff"), "x": [np.nan, 10, 20, 30], "z": 0.0})
    bags = km.read_bags(new, bag="bag", missing="impute")
    for data in (bags, km.Gaussians.from_bags(bags)):
        with pytest.raises(
            km.KmedistError, match="'x' were filled with this data's own means.*like="
        ):
            model.transform(data)
    whole = km.read_bags(new.fillna(20), bag="bag", missing="impute")
    assert model.transform(whole).tolist() == [[15, 0], [25, 0]]
