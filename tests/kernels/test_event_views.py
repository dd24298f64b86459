import numpy as np
import pytest

import kmedist as km
from tests.events import READING, orders_and_labels


@pytest.fixture(scope="module")
def case():
    orders, labels = orders_and_labels()
    tickets = orders.sample(150, random_state=0)[["customer", "when"]]
    tickets = tickets.assign(hours=np.random.default_rng(0).random(150))
    bags = km.read_bags({"orders": orders, "tickets": tickets}, label_table=labels, **READING)
    views = km.embed(bags, features="views", dtype="float64").features
    rows = labels.reset_index().merge(orders).query("when < as_of").sort_values("when")
    return bags.as_block(), views, rows.assign(age=(rows["as_of"] - rows["when"]).dt.days)


def statistics(case, name):
    block, views, _ = case
    view = views.views[f"orders/{name}"].view
    return view._values(views.only([f"orders/{name}"]).sums(block))


def has_column(values, expected, rtol=1e-5):
    expected = expected.reindex(range(len(values))).dropna()
    return np.isclose(values[expected.index].T, expected.to_numpy(), rtol).all(axis=1).any()


def test_the_features_are_the_aggregates_that_pandas_gives(case):
    rows = case[2]
    by_bag = rows.groupby("index")
    times = rows.drop_duplicates(["index", "age"])
    pauses = -times.groupby("index")["age"].diff()
    deviations = (rows["amount"] - by_bag["amount"].transform("mean")).abs()
    on_web = rows.query("channel == 'web'").groupby("index")
    expected = {
        "totals": [
            by_bag.size(),
            by_bag["amount"].sum(),
            *by_bag[["age", "channel"]].nunique().T.iloc,
        ],
        "spread": [
            by_bag["amount"].mean(),
            pauses.groupby(times["index"]).mean(),
            deviations.groupby(rows["index"]).mean(),
        ],
        "time": [by_bag["age"].min(), by_bag["age"].max()],
        "category_counts": [on_web.size()],
        "by_category": [on_web["amount"].mean(), on_web["amount"].sum()],
    }
    for name, columns in expected.items():
        values = statistics(case, name)
        assert [has_column(values, column) for column in columns] == [True] * len(columns), name
    assert has_column(statistics(case, "spread"), by_bag["amount"].max(), rtol=0.2)


def test_sums_merge_across_any_cut(case):
    block, views, _ = case
    merged = np.zeros((block.n_bags, views.sum_width))
    for bags, strip in block.strips(331):
        merged[bags] += views.sums(strip)
    np.testing.assert_allclose(views.finish(merged), views.embed(block), atol=1e-4)


@pytest.mark.parametrize("name", ["orders/categories", "tickets/shares_normal"])
def test_pull_back_is_the_gradient_of_the_link(case, name):
    block, views, _ = case
    view = views.views[name]
    sums = views.only([name]).sums(block)[-20:]
    sums = sums[sums.any(axis=1)]
    rng = np.random.default_rng(0)
    gradients = rng.normal(size=(len(sums), view.width))
    step = 1e-6 * sums * rng.normal(size=sums.shape)
    change = ((view.link(sums + step) - view.link(sums)) * gradients).sum(axis=1)
    np.testing.assert_allclose((view.pull_back(sums, gradients) * step).sum(axis=1), change, 1e-3)
