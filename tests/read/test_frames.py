"""Every job takes every kind of frame, with text, as it takes the table that was read from it."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.linear_model import LinearRegression

import kmedist as km

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame({"x": RNG.normal(size=60), "kind": RNG.choice(["a", "b"], 60)})
Y = ROWS["x"].to_numpy() + (ROWS["kind"] == "a").to_numpy()
KINDS = {
    "pandas": lambda frame: frame,
    "dask": lambda frame: dd.from_pandas(frame, 2),
    "polars": pl.from_pandas,
    "polars, with categories": lambda frame: pl.from_pandas(frame).cast(
        {pl.String: pl.Categorical}
    ),
    "arrow": pa.Table.from_pandas,
    "a stream": lambda frame: pa.Table.from_pandas(frame).to_reader(25),
}
JOBS = {
    "embed": lambda make: km.embed(make(ROWS), features="random").values,
    "gram": lambda make: km.gram(make(ROWS[:9]), make(ROWS)).values,
    "test": lambda make: km.two_sample_test(make(ROWS[:30]), make(ROWS[30:])).statistic,
    "compare": lambda make: km.compare(make(ROWS[:30]), make(ROWS[30:]), n_permutations=19).pvalue,
    "squash": lambda make: km.squash_rows(make(ROWS), 5).points,
    "regress": lambda make: km.SMMRegressor(C=1).fit(make(ROWS), Y).score(make(ROWS[:4]), Y[:4]),
    "conditional": lambda make: (
        km.ConditionalEmbedding(km.RBF(1.0)).fit(make(ROWS), Y).predict(make(ROWS[:1]))
    ),
    "evaluate": lambda make: km.evaluate(km.SMMRegressor(C=1), make(ROWS), Y, folds=2).metrics[
        "r2"
    ],
}


def as_read(frame):
    return km.read_table(frame, categorical="kind")


@pytest.mark.parametrize("job", JOBS)
def test_every_job_takes_every_frame(job):
    expected = JOBS[job](as_read)
    for kind, make in KINDS.items():
        np.testing.assert_allclose(JOBS[job](make), expected, atol=1e-5, err_msg=kind)


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_of_bags_predicts_from_such_a_frame(kind):
    make = KINDS[kind]
    frame = ROWS.assign(unit=np.arange(60) % 10, ill=np.arange(60) % 2 == 1)
    for columns in (["unit", "x", "kind", "ill"], ["unit", "x", "ill"]):
        bags = km.read_bags(make(frame[columns]), bag="unit", label="ill", transform="arcsinh:2")
        model = km.SMMClassifier(C=1, calibrate=False).fit(bags)
        scores = model.decision_function(make(frame[columns[:-1]]))
        np.testing.assert_allclose(scores, model.decision_function(bags))
        assert model.predict(make(frame[columns])).dtype == bool


def test_arrow_types():
    columns = {
        "id": [2**60 + 1, 2**60 + 2, None],
        "t": pd.to_datetime(["1970-01-03"] * 3).date.tolist(),
        "v": pl.Series([[1.0, 2.0]] * 3, dtype=pl.Array(pl.Float32, 2)),
    }
    bags = km.read_bags(pl.DataFrame(columns), bag="id", dates="t", missing="drop")
    assert bags.ids.tolist() == [str(2**60 + 1), str(2**60 + 2)]
    assert bags[0][0, [0, -2, -1]].tolist() == [2, 1, 2]


def test_text_that_is_not_used_is_named_and_a_coreset_keeps_it():
    frame = ROWS.assign(place=[f"p{i % 30}" for i in range(60)])
    with pytest.warns(km.KmedistWarning, match="'place' of the frame is not used"):
        km.embed(frame)
    assert {"kind", "place"} <= set(km.squash_rows(pl.from_pandas(frame), 5).to_frame())


def test_rows_with_gaps_are_filled_as_before_and_never_dropped_unseen():
    gappy = ROWS[["x"]].mask(ROWS[["x"]] > 1)
    filling = km.SMMRegressor(C=1).fit(km.read_table(gappy, missing="impute"), Y)
    np.testing.assert_allclose(filling.predict(gappy), filling.predict(gappy.fillna(gappy.mean())))
    dropping = km.SMMRegressor(C=1).fit(km.read_table(ROWS, missing="drop"), Y)
    with pytest.raises(km.KmedistError, match="missing value"):
        dropping.predict(ROWS.assign(x=gappy["x"]))


def test_the_context_of_a_frame_with_text():
    frame = ROWS.assign(site=np.arange(60) % 4)
    expected = km.DomainContext().fit_transform(km.read_table(frame, group="site"))
    context = km.DomainContext(group="site").fit(pl.from_pandas(frame))
    np.testing.assert_allclose(context.transform(pa.Table.from_pandas(frame)), expected, atol=1e-5)


def test_a_coreset_of_a_table_has_its_rows_as_they_were_written():
    frame = ROWS.assign(place=[f"p{i % 30}" for i in range(60)], secret=1.0)
    table = km.read_table(frame, exclude="secret")
    rows = km.squash_rows(table, 5).to_frame()
    assert "secret" not in rows
    written = ["kind", "place"]
    assert rows[written].to_numpy().tolist() == frame[written].to_numpy()[rows["index"]].tolist()
    frame["x"] = frame["x"].to_numpy()[::-1]
    with pytest.warns(km.KmedistWarning, match="has changed since it was read"):
        assert "place" not in km.squash_rows(table, 5).to_frame()


@pytest.mark.parametrize("kind", ["pandas", "dask", "polars"])
def test_another_librarys_estimator_gets_the_encoded_rows(kind):
    result = km.evaluate(LinearRegression(), KINDS[kind](ROWS), Y, baselines=[])
    assert result.metrics["r2"] == pytest.approx(1)
