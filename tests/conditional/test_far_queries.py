import tracemalloc
from dataclasses import replace

import dask.array as da
import numpy as np
import pytest

import kmedist as km
from kmedist.conditional import fit_options
from kmedist.conditional.far_queries import Ranges
from kmedist.conditional.scoring import score_distributions
from kmedist.data.rows import Rows
from kmedist.solvers import lengthscale_search

RNG = np.random.default_rng(0)
X = RNG.uniform(size=(200, 6))
Y = 10 * X[:, 0] + 0.1 * RNG.normal(size=200)
QUERIES = np.full((4, 6), 0.5)
QUERIES[[1, 2, 3], [0, 0, 5]] = 1.1, 1.5, -0.5
QUICK = {"kernel": km.RBF(5.0), "regularization": 1e-4, "detrend": False}


@pytest.mark.filterwarnings("ignore:.*lengthscale")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel": "rbf"},
        {"kernel": km.Polynomial(1)},
        {"kernel": "linear", "normalize": False},
        {"features": km.Nystrom(32), "detrend": True},
        {"features": km.RandomFeatures(128)},
    ],
)
@pytest.mark.parametrize("is_large", [False, True])
def test_one_column_well_beyond_its_range_is_far(options, is_large, monkeypatch, tmp_path):
    if is_large:
        monkeypatch.setattr(fit_options, "_MAX_ROWS_IN_MEMORY", 0)
        monkeypatch.setattr(fit_options, "_MAX_ROWS_IN_MEMORY_WITH_MAP", 0)
    model = km.ConditionalEmbedding(**QUICK | options, bandwidth=1.0, calibrate=False)
    model.fit(X, Y).save(tmp_path / "model")
    far = km.load(tmp_path / "model").predict_distribution(QUERIES).diagnostics.far
    assert far.tolist() == [False, False, True, True]


def test_every_way_of_asking_warns():
    model = km.ConditionalEmbedding(**QUICK).fit(X, Y)
    answers = model.predict_distribution(QUERIES)
    calls = dict.fromkeys(
        ["mean", "var", "cov", "interval", "sample", "weights", "probability"], ()
    )
    calls |= {"moment": (2,), "expect": (np.sin,), "cdf": (1,), "pdf": (1,), "quantile": (0.5,)}
    for name, arguments in calls.items():
        with pytest.warns(km.KmedistWarning, match="2 of the rows are far"):
            getattr(answers, name)(*arguments)
    with pytest.warns(km.KmedistWarning, match="far"):
        np.testing.assert_allclose(model.predict(QUERIES)[2:], Y.mean())


def test_a_kernel_without_a_lengthscale_extrapolates_and_says_so(tmp_path):
    y = 2 * X[:, 0] + 0.05 * np.random.default_rng(1).normal(size=200)
    km.ConditionalEmbedding(km.Polynomial(1), features=None).fit(X[:, :1], y).save(
        tmp_path / "model"
    )
    model = km.load(tmp_path / "model")
    with pytest.warns(km.KmedistWarning, match="1 of the rows .*, and their answers are extrap"):
        np.testing.assert_allclose(model.predict([[0.5], [1.5]]), [1, 3], atol=0.05)
    answers = model.predict_distribution([[0.5], [1.5], [100]])
    assert answers.diagnostics.far.tolist() == [False, True, True]
    mixed = "2 of the rows .*: 1 get its marginal distribution, and the others"
    with pytest.warns(km.KmedistWarning, match=mixed):
        np.testing.assert_allclose(answers.mean(), [1, 3, y.mean()], atol=0.05)
    with pytest.warns(km.KmedistWarning, match=mixed):
        near, extrapolated, _ = answers.var()
    assert extrapolated == pytest.approx(y.var())
    assert near < extrapolated / 50
    with pytest.warns(km.KmedistWarning, match=mixed):
        weights = np.asarray(answers.weights())
    assert np.isclose(weights, 1 / 200).all(axis=1).tolist() == [False, False, True]


def test_a_model_stored_without_ranges_goes_on_without_them(tmp_path):
    model = km.ConditionalEmbedding(**QUICK).fit(X, Y)
    model._machine = replace(model._machine, ranges=None)
    model.save(tmp_path / "model")
    assert km.load(tmp_path / "model").predict(QUERIES)[2] > 8


@pytest.mark.parametrize("shape", [(300, 2), (300, 300)])
def test_ordinary_rows_with_heavy_tails_are_rarely_far(shape):
    rng = np.random.default_rng(0)
    ranges = Ranges.from_columns(rng.lognormal(size=shape), np.ones(shape[1]))
    assert ranges.excludes(rng.lognormal(size=(2000, shape[1]))).mean() < 0.02


def test_a_wild_value_hides_nothing_and_two_levels_may_be_interpolated():
    x = np.c_[X[:, 0], X[:, 1] > 0.5]
    x[:3, 0] = -9999
    queries = np.array([[0.5, 0.5], [-9999, 0], [-50, 0], [3, 0]])
    assert Ranges.from_columns(x, np.ones(2)).excludes(queries).tolist() == [
        False,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("options", [{}, {"level2": None}, {"kernel": "linear"}])
def test_bags_beyond_the_training_range_are_far(options):
    rng = np.random.default_rng(0)
    means = np.r_[rng.uniform(0, 2, 120), [4] * 10]
    bags = rng.normal(size=(130, 60, 3))
    bags[..., 0] += means[:, None]
    model = km.ConditionalEmbedding(**options).fit(bags[:80], means[:80])
    far = model.predict_distribution(bags[80:]).diagnostics.far
    assert far[:40].sum() <= 1
    assert far[40:].all()


def test_a_lengthscale_that_isolates_every_row_is_not_taken(monkeypatch):
    monkeypatch.setattr(lengthscale_search, "_LENGTHSCALE_RANGE", (-5.0, -4.0))
    kernel = km.RBF(1.0)
    assert (
        lengthscale_search.fit_lengthscales(
            kernel, Rows(X, Y[:, None], np.ones(200)), True, True
        ).kernel
        == kernel
    )


def test_many_responses_cost_no_square():
    y = np.random.default_rng(0).normal(size=(60, 600))
    model = km.ConditionalEmbedding(
        km.RBF(1.0), regularization=0.1, bandwidth=1.0, calibrate=False, normalize=False
    ).set_params(features=None)
    answers = model.fit(X[:60], y).predict_distribution(X[:5])
    weights = np.asarray(answers.weights())
    tracemalloc.start()
    variances = answers.var()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 600**2
    means = weights @ y
    np.testing.assert_allclose(variances, weights @ y**2 - means**2, atol=1e-9)
    np.testing.assert_allclose(
        answers.cov()[0], y.T * weights[0] @ y - np.outer(means[0], means[0]), atol=1e-9
    )
    with pytest.raises(km.KmedistError, match=r"Use var\(\)"):
        model.predict_distribution(da.zeros((10**7, 6))).cov()


def test_too_many_features_or_draws_are_refused():
    with pytest.raises(km.KmedistError, match="fewer features"):
        km.ConditionalEmbedding(features=km.RandomFeatures(10**6)).fit(X, Y)
    with pytest.raises(km.KmedistError, match="Draw fewer"):
        km.ConditionalEmbedding(**QUICK).fit(X, Y).predict_distribution(X).sample(10**12)


@pytest.mark.filterwarnings("ignore:.*(far from the training data|lengthscale)")
@pytest.mark.parametrize(
    "options",
    [{}, {"kernel": km.Polynomial(1), "detrend": True}, {"normalize": False}, {"calibrate": False}],
)
def test_only_far_queries_have_unbounded_intervals(options, tmp_path):
    km.ConditionalEmbedding(**QUICK | options).fit(X, np.c_[Y, -Y]).save(tmp_path / "model")
    intervals = km.load(tmp_path / "model").predict_distribution(QUERIES).interval()
    assert np.isfinite(intervals[:2]).all()
    assert (intervals[2:] == [-np.inf, np.inf]).all()


@pytest.mark.parametrize("sentinel", [9999, -9999, 1e30])
@pytest.mark.parametrize(("column", "n_wild"), [(0, 1), (0, 4), (1, 1), (2, 1)])
def test_a_sentinel_does_not_switch_the_far_check_off(sentinel, column, n_wild):
    table = np.c_[X[:50, :2], Y[:50]]
    table[:n_wild, column] = sentinel
    model = km.ConditionalEmbedding("rbf").fit(table[:, :2], table[:, 2])
    answers = model.predict_distribution([[0.5, 0.5], [1.5, 0.5], [-0.5, 0.5], [50, 0.5]])
    assert answers.diagnostics.far.tolist() == [False, True, True, True]
    with pytest.warns(km.KmedistWarning, match="far"):
        assert answers.quantile(0.5)[0] == pytest.approx(5, abs=0.7)


def test_a_bag_of_sentinels_does_not_vouch_for_far_bags():
    rng = np.random.default_rng(0)
    means = np.r_[rng.uniform(0, 2, 70), [5, 8, 50]]
    bags = rng.normal(size=(73, 40, 2)) + means[:, None, None]
    bags[0, :, 0] = 9999
    model = km.ConditionalEmbedding().fit(bags[:60], means[:60])
    assert model.predict_distribution(bags[60:]).diagnostics.far.tolist() == [0] * 10 + [1] * 3


@pytest.mark.filterwarnings("ignore:.*far from the training data")
def test_unbounded_intervals_are_counted_apart_and_not_drawn():
    answers = km.ConditionalEmbedding(**QUICK).fit(X, Y).predict_distribution(QUERIES)
    tested = Rows(QUERIES, np.array([[5.0], [0], [15], [5]]), np.ones(4))
    metrics, _ = score_distributions(answers, Rows(X, Y[:, None], np.ones(200)), tested)
    assert (metrics["coverage_90"], metrics["unbounded_90"]) == (0.5, 0.5)
    assert metrics["width_90"] < 10
    outer_band, *_, far_lines = km.plot.quantile_fan(answers, [0, 1, 2, 3]).collections
    assert max(path.vertices[:, 0].max() for path in outer_band.get_paths()) == 1
    assert [line[0, 0] for line in far_lines.get_segments()] == [2, 3]
