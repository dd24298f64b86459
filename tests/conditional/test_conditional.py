import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from scipy.spatial.distance import cdist
from sklearn.isotonic import isotonic_regression

import kmedist as km
from kmedist.conditional import fit_options, fitting, regression, tuning
from kmedist.conditional.scoring import hold_out_fifth
from kmedist.kernels.weighted_sample import Atoms, WeightedSample
from kmedist.solvers import lengthscale_search
from kmedist.store import checkpoints

RAW = {"normalize": False, "detrend": False}
PINBALL_LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
QUERIES = np.array([[0.2, 0.5], [0.5, 0.1], [0.8, 0.9]])


def truth(x):
    return stats.norm(3 * np.sin(4 * x[:, 0]), 0.2 + x[:, 0])


def draw(n, seed=0):
    x = np.random.default_rng(seed).uniform(size=(n, 2))
    return x, truth(x).rvs(random_state=seed + 1)


@pytest.fixture
def tune_on_few_rows(monkeypatch):
    monkeypatch.setattr(fitting, "_LENGTHSCALE_ROWS", 200)
    monkeypatch.setattr(fitting, "_SCREEN_ROWS", 300)
    monkeypatch.setattr(fitting, "_SCREEN_HELD_OUT", 150)
    monkeypatch.setattr(fitting, "_ENOUGH_HELD_OUT", 140)
    monkeypatch.setattr(tuning, "_MAX_DENSITY_ROWS", 200)


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    if request.param == "large":
        for name, value in {
            "_MAX_ROWS_IN_MEMORY": 0,
            "_MAX_ROWS_IN_MEMORY_WITH_MAP": 0,
            "_MAX_LANDMARKS": 96,
        }.items():
            monkeypatch.setattr(fit_options, name, value)
    return request.param


@pytest.mark.filterwarnings("ignore:.*far from the training data")
@pytest.mark.parametrize("seed", range(12))
def test_raw_weights_are_the_formulas_and_obey_the_bound(seed):
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 60)
    epsilon = 10 ** rng.uniform(-5, 0)
    kernel = [km.RBF(0.7), km.Laplacian(2.0), km.Polynomial(2), km.LaplacianL1([1.0, 3.0])][
        seed % 4
    ]
    x = rng.normal(size=(n, 2))
    y = rng.integers(0, 5, n)
    queries = 3 * rng.normal(size=(7, 2))
    answers = (
        km.ConditionalEmbedding(kernel, features="exact", regularization=epsilon, **RAW)
        .fit(x, y)
        .predict_distribution(queries)
    )
    expected = np.linalg.solve(kernel(x, x) + n * epsilon * np.eye(n), kernel(x, queries)).T
    np.testing.assert_allclose(answers.weights(), expected, atol=1e-7)
    assert (
        n * (np.asarray(answers.weights()) ** 2).sum(axis=1)
        <= np.diag(kernel(queries, queries)) / epsilon
    ).all()
    np.testing.assert_allclose(
        answers.probability(1, 3), expected @ ((y >= 1) & (y <= 3)), atol=1e-6
    )
    np.testing.assert_allclose(answers.var(), expected @ y**2 - (expected @ y) ** 2, atol=1e-5)
    np.testing.assert_allclose(answers.diagnostics.weight_sum, expected.sum(axis=1), atol=1e-6)


def test_the_l1_kernel_is_its_formula():
    x = draw(9)[0]
    z = draw(5, 1)[0]
    np.testing.assert_allclose(
        km.LaplacianL1(2.0)(x + 1e3, z + 1e3), np.exp(-cdist(x, z, "cityblock") / 2)
    )


@pytest.mark.parametrize("kind", [km.Nystrom, km.RandomFeatures])
@pytest.mark.filterwarnings("ignore:.*off the exact kernel")
def test_features_converge_to_the_exact_weights(kind, size):
    x, y = draw(500)
    counts = np.arange(500) % 3
    options = {
        "kernel": km.RBF(0.2),
        "regularization": 1e-3,
        "bandwidth": 1.0,
        "calibrate": False,
        **RAW,
    }
    exact = km.ConditionalEmbedding(features=None, **options).fit(
        x.repeat(counts, 0), y.repeat(counts)
    )
    exact = exact.predict_distribution(QUERIES)
    errors = []
    for count in (16, 1024):
        model = km.ConditionalEmbedding(features=kind(count), **options).fit(
            da.from_array(x, (70, 1)), da.from_array(y, 90), counts
        )
        answers = model.predict_distribution(QUERIES)
        errors.append(np.abs(answers.mean() - exact.mean()).max())
    assert errors[1] < min(0.02, errors[0] / 5)
    np.testing.assert_allclose(answers.cdf([0, 2]), exact.cdf([0, 2]), atol=0.02)
    np.testing.assert_allclose(answers.weights() @ y, answers.mean(), atol=1e-3)
    weights = np.asarray(answers.weights())
    np.testing.assert_allclose(
        answers.diagnostics.effective_size, weights.sum(1) ** 2 / (weights**2).sum(1), rtol=0.7
    )


@pytest.mark.parametrize("seed", range(5))
def test_the_repair_is_isotonic_regression(seed):
    rng = np.random.default_rng(seed)
    atoms = np.sort(rng.normal(size=30))
    weights = rng.normal(1, 2, 30)
    valid = WeightedSample(Atoms.at(atoms[:, None]), weights[None], np.zeros((1, 1))).made_valid()
    sums = np.cumsum(weights)[:-1] / weights.sum()
    expected = isotonic_regression(sums, sample_weight=np.diff(atoms)).clip(0, 1)
    np.testing.assert_allclose(valid.weights.cumsum()[:-1], expected, atol=1e-12)


@pytest.mark.parametrize("kernel", [km.RBF(1.0), km.Laplacian(1.0), km.LaplacianL1(1.0)])
def test_the_lengthscales_gradient(kernel):
    x, y = draw(40)
    logs = np.array([-1.0, 0.5, -2])
    weights = np.linspace(0.5, 2, 40)
    halves = [slice(20), slice(20, 40)]
    arguments = kernel, [lengthscale_search._Patch(x[i], y[i, None], weights[i]) for i in halves]
    steps = [
        lengthscale_search._objective(logs + 1e-5 * step, *arguments)[0]
        for step in np.r_[np.eye(3), -np.eye(3)]
    ]
    np.testing.assert_allclose(
        lengthscale_search._objective(logs, *arguments)[1],
        np.subtract(steps[:3], steps[3:]) / 2e-5,
        atol=0.01,
    )


@pytest.mark.filterwarnings("ignore:1 of the rows are far")
@pytest.mark.parametrize("detrend", [False, True])
def test_answers_are_valid_consistent_and_near_the_truth(size, detrend, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting, "_LENGTHSCALE_ROWS", 600)
    monkeypatch.setattr(tuning, "_MAX_DENSITY_ROWS", 200)
    x, y = draw(600 if size == "small" else 3000)
    model = km.ConditionalEmbedding("rbf", detrend=detrend).fit(x, y)
    answers = model.predict_distribution(np.r_[QUERIES, [[500, 0]]])
    grid = np.linspace(-12, 12, 601)
    assert answers.diagnostics.far.tolist() == [False, False, False, True]
    assert (
        np.abs(
            answers.quantile(PINBALL_LEVELS)[:3] - truth(QUERIES).ppf(PINBALL_LEVELS[:, None]).T
        ).mean()
        < 0.2
    )
    np.testing.assert_allclose(
        answers.quantile(PINBALL_LEVELS)[3], np.quantile(y, PINBALL_LEVELS), atol=0.05
    )
    cdf = answers.cdf(grid)
    pdf = answers.pdf(grid)
    assert (
        min(np.diff(cdf).min(), pdf.min(), np.diff(answers.quantile(PINBALL_LEVELS)).min())
        >= -1e-12
    )
    np.testing.assert_allclose(
        [integrate.trapezoid(pdf, grid), cdf[:, -1] - cdf[:, 0]], 1, atol=1e-3
    )
    np.testing.assert_allclose(
        answers.cdf(answers.quantile(PINBALL_LEVELS) + 1e-9),
        np.tile(PINBALL_LEVELS, (4, 1)),
        atol=0.04,
    )
    np.testing.assert_allclose(answers.var(), answers.moment(2) - answers.mean() ** 2, atol=1e-9)
    drawn = answers.sample(20000)
    np.testing.assert_allclose(np.cos(drawn).mean(axis=1), answers.expect(np.cos), atol=0.02)
    np.testing.assert_allclose(
        (drawn > answers.mean()[:, None]).mean(axis=1),
        answers.probability(answers.mean()),
        atol=0.02,
    )
    new, unseen = draw(4000, 5)
    low, high = model.predict_distribution(new).interval(0.9).T
    assert ((low <= unseen) & (unseen <= high)).mean() == pytest.approx(0.9, abs=0.035)
    model.save(tmp_path / "model")
    loaded = km.load(tmp_path / "model").predict_distribution(
        da.from_array(np.r_[QUERIES, [[500, 0]]], 1)
    )
    np.testing.assert_allclose(loaded.sample(20000), drawn, atol=1e-4)
    np.testing.assert_allclose(loaded.interval(), answers.interval(), atol=1e-4)


@pytest.mark.usefixtures("tune_on_few_rows")
def test_two_responses_keep_their_dependence(size):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (700 if size == "small" else 4000, 1))
    first = rng.normal(size=len(x))
    y = pd.DataFrame(
        {"a": first, "b": 100 + 5 * x[:, 0] + x[:, 0] * first + 0.3 * rng.normal(size=len(x))}
    )
    answers = km.ConditionalEmbedding("rbf").fit(x, y).predict_distribution([[-0.7], [0.7]])
    np.testing.assert_allclose(answers.mean(), [[0, 96.5], [0, 103.5]], atol=0.25)
    np.testing.assert_allclose(answers.cov()[:, 0, 1], [-0.7, 0.7], atol=0.3)
    both_high = answers.probability([[0, 96.5], [0, 103.5]], np.inf)
    assert both_high[0] < 0.15 < 0.35 < both_high[1]
    assert [
        values.shape
        for values in (
            answers.quantile(PINBALL_LEVELS),
            answers.interval(),
            answers.sample(3),
            answers.pdf([0, 100]),
        )
    ] == [(2, 5, 2), (2, 2, 2), (2, 3, 2), (2,)]


def test_a_common_value_keeps_its_probability(size):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(800, 1))
    y = (rng.random(800) < x[:, 0]) * rng.exponential(size=800)
    answers = km.ConditionalEmbedding("rbf").fit(x, y).predict_distribution([[0.2], [0.8]])
    np.testing.assert_allclose(answers.probability(0, 0), [0.8, 0.2], atol=0.1)


@pytest.mark.parametrize("form", [km.Bags.from_arrays, km.Gaussians.from_bags, km.embed])
@pytest.mark.usefixtures("tune_on_few_rows")
def test_bags_gaussians_and_embeddings_are_inputs(form, tmp_path):
    rng = np.random.default_rng(0)
    spreads = rng.uniform(1, 3, 120)
    data = form([rng.normal(scale=spread, size=(100, 2)) for spread in spreads])
    km.ConditionalEmbedding().fit(data[:100], spreads[:100]).save(tmp_path / "model")
    assert km.load(tmp_path / "model").score(data[100:], spreads[100:]) > 0.85


@pytest.mark.usefixtures("tune_on_few_rows")
def test_replicates_do_not_narrow_the_intervals(monkeypatch):
    monkeypatch.setattr(fitting, "_ENOUGH_HELD_OUT", 300)
    x, y = draw(150)
    groups = np.arange(150).repeat(4)
    new, unseen = draw(2000, 5)
    low, high = (
        km.ConditionalEmbedding()
        .fit(x[groups], y[groups], groups=groups)
        .predict_distribution(new)
        .interval()
        .T
    )
    assert ((low <= unseen) & (unseen <= high)).mean() > 0.84


def test_mistakes_are_named():
    x, y = draw(30)
    answers = km.ConditionalEmbedding(km.RBF(1.0)).fit(x, y).predict_distribution(QUERIES)
    for call, message in [
        (lambda: answers.quantile([5, 95]), "from 0 to 1"),
        (lambda: answers.probability(2, 1), "Swap"),
        (lambda: answers.probability([1, 2]), "one for each"),
        (lambda: answers.expect(np.sum), "a value for each"),
        (lambda: km.ConditionalEmbedding().fit(x, np.r_[y[:7], np.nan, y[8:]]), "Row 7 of y"),
        (lambda: km.ConditionalEmbedding(level2="rbf").fit(x, y), "no level 2"),
    ]:
        with pytest.raises(km.KmedistError, match=message):
            call()


@pytest.mark.usefixtures("tune_on_few_rows")
def test_counts_stay_whole(size):
    rng = np.random.default_rng(0)
    x = rng.uniform(size=(900, 1))
    answers = (
        km.ConditionalEmbedding("rbf")
        .fit(x, rng.poisson(100 * x[:, 0] + 5))
        .predict_distribution([[0.45]])
    )
    assert answers.probability(49, 51)[0] == pytest.approx(3 * stats.poisson.pmf(50, 50), abs=0.05)
    assert answers.probability(50.2, 50.8)[0] == 0
    assert not (answers.sample(20) % 1).any()
    both = np.c_[rng.random(900) < x[:, 0], rng.normal(size=900)]
    answers = km.ConditionalEmbedding("rbf").fit(x, both).predict_distribution([[0.8]])
    assert answers.probability([1, -np.inf], [1, np.inf])[0] == pytest.approx(0.8, abs=0.1)


@pytest.mark.parametrize("features", ["auto", "random"])
@pytest.mark.usefixtures("tune_on_few_rows")
def test_a_far_bag_is_flagged(features):
    rng = np.random.default_rng(0)
    bags = (means := rng.normal(size=60))[:, None, None] + rng.normal(size=(60, 30, 2))
    answers = (
        km.ConditionalEmbedding(features=features)
        .fit(bags, means)
        .predict_distribution([bags[0], bags[0] + 100])
    )
    assert answers.diagnostics.far.tolist() == [False, True]


@pytest.mark.usefixtures("tune_on_few_rows")
def test_raw_residuals_keep_their_trend_and_few_rows_promise_nothing():
    x, y = draw(300)
    assert (
        km.ConditionalEmbedding("rbf", normalize=False, detrend=True)
        .fit(x, y + 100)
        .score(x, y + 100)
        > 0.8
    )
    for rows, weights in ((slice(9), None), (slice(None), np.r_[1000, np.ones(299)])):
        with pytest.warns(km.KmedistWarning, match="Too few rows"):
            km.ConditionalEmbedding("rbf").fit(x[rows], y[rows], weights).predict_distribution(
                QUERIES
            ).interval()


@pytest.mark.usefixtures("tune_on_few_rows")
def test_a_stopped_fit_goes_on_from_the_blocks_that_it_had_summed(tmp_path, monkeypatch):
    x = np.random.default_rng(0).normal(size=(16_384, 2))
    table = km.Bags(x[:, :1], np.arange(len(x) + 1), labels=x.sum(axis=1))
    first_rows = []
    sums = regression._sum_block
    model = km.ConditionalEmbedding(km.RBF(1.0), features=km.Nystrom(16), detrend=False)
    expected = model.fit(table).predict(x[:9, :1])

    def counted(shared, x, y, weights, first_row):
        first_rows.append(first_row)
        if first_row >= 8192 and is_failing:
            raise KeyboardInterrupt
        return sums(shared, x, y, weights, first_row)

    monkeypatch.setattr(regression, "_sum_block", counted)
    monkeypatch.setattr(checkpoints, "_SECONDS_BETWEEN", 0)
    monkeypatch.setattr(checkpoints, "_BLOCKS_PER_THREAD", 2)
    with dask.config.set(scheduler="synchronous", num_workers=1):
        is_failing = True
        with pytest.raises(KeyboardInterrupt):
            model.fit_into(tmp_path / "m", table, False)
        is_failing = False
        first_rows[:] = []
        model.fit_into(tmp_path / "m", table, False)
    assert sorted(filter(None, first_rows)) == [8192, 10240, 12288, 14336]
    np.testing.assert_allclose(km.load(tmp_path / "m").predict(x[:9, :1]), expected, atol=1e-6)


def test_raw_detrended_weights_give_one_mean():
    x, noise = np.random.default_rng(0).normal(size=(2, 100, 1))
    model = km.ConditionalEmbedding(km.RBF(1.0), regularization=0.1, normalize=False, detrend=True)
    answers = model.fit(x, 100 + x + noise).predict_distribution(x[:5])
    np.testing.assert_allclose(answers.moment(1), answers.mean())
    np.testing.assert_allclose(answers.moment(2) - answers.mean() ** 2, answers.var(), atol=1e-8)


@pytest.mark.usefixtures("tune_on_few_rows")
def test_a_model_of_bags_reports_the_error_of_its_features(tmp_path):
    bags = km.Bags.from_arrays(
        np.random.default_rng(0).normal(size=(30, 20, 2)), labels=np.arange(30.0)
    )
    km.ConditionalEmbedding(features=km.RandomFeatures(16)).fit(bags).save(tmp_path / "m")
    assert (
        km.load(tmp_path / "m").error_
        == km.embed(bags, features=km.RandomFeatures(16)).error
        > 0.005
    )


def test_the_density_of_counts_is_not_smoothed_away():
    rng = np.random.default_rng(0)
    x = rng.random((600, 1))
    assert km.ConditionalEmbedding(km.RBF(0.3)).fit(x, rng.poisson(3 * x[:, 0])).bandwidth_ < 0.75


def test_a_few_groups_with_their_own_levels_promise_nothing():
    rng = np.random.default_rng(0)
    groups = np.arange(200) % 5
    x = rng.uniform(size=(200, 2))
    noise = rng.normal(size=200)
    model = km.ConditionalEmbedding(km.RBF(1.0))
    assert np.isfinite(model.fit(x, noise, groups=groups).predict_distribution(x).interval()).all()
    answers = model.fit(x, noise + 10 * groups, groups=groups).predict_distribution(x)
    with pytest.warns(km.KmedistWarning, match="Too few rows or groups"):
        assert np.isinf(answers.interval()).all()


def test_uncalibrated_intervals_claim_no_more_than_their_rows_can_cover():
    model = km.ConditionalEmbedding(km.RBF(1.0), calibrate=False).fit(*draw(30))
    answers = model.predict_distribution(QUERIES)
    np.testing.assert_allclose(answers.interval(0.8), answers.quantile([0.1, 0.9]))
    with pytest.warns(km.KmedistWarning, match="Too few rows"):
        assert np.isinf(answers.interval(0.99)).all()


@pytest.mark.filterwarnings("ignore:.*far from the training data")
def test_lengthscales_fitted_to_few_rows_do_not_narrow_the_intervals():
    is_covered = []
    for seed in range(6):
        x, noise = np.split(np.random.default_rng(seed).uniform(size=(330, 13)), [12], axis=1)
        y = x[:, :6].sum(axis=1) + 2 * noise[:, 0]
        model = km.ConditionalEmbedding("rbf", detrend=True).fit(x[:30], y[:30])
        low, high = model.predict_distribution(x[30:]).interval(0.9).T
        is_covered.append((low <= y[30:]) & (y[30:] <= high))
    assert np.mean(is_covered) > 0.86


def test_windows_of_a_series_are_held_out_in_runs():
    walks = np.random.default_rng(0).normal(size=(1200, 3)).cumsum(axis=0)
    frame = pd.DataFrame(walks[:, :2], columns=["a", "b"]).assign(y=walks[::10, 2].repeat(10))
    bags = km.read_bags(frame.assign(t=np.arange(1200)), window="t:10", label="y")
    rows = km.ConditionalEmbedding(features=km.RandomFeatures(256))._prepare(bags).rows
    train, _ = hold_out_fifth(rows, 0)
    assert 1 <= np.count_nonzero(np.diff(train.weights)) <= 4
    for _, tested in fitting._split_sample(rows, 0):
        assert np.count_nonzero(np.diff(tested) > 1) <= 1
