import pickle

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import kmedist as km
from kmedist.conditional import fit_options, fitting, neighbours
from kmedist.conditional.tuning import PINBALL_LEVELS, pinball_loss

pytestmark = pytest.mark.filterwarnings("ignore:.*off the exact kernel")
DAYS = np.random.default_rng(0).normal(size=150)


def draw(n, seed):
    """Each of 150 days has a level of its own, which 64 landmarks cannot follow."""
    rng = np.random.default_rng(seed)
    days = rng.integers(0, 150, n)
    x = np.c_[days, rng.uniform(size=n)]
    return x, DAYS[days] + x[:, 1] + 0.3 * rng.normal(size=n)


def loss(model, x, y):
    return pinball_loss(
        y[:, None], model.predict_distribution(x).quantile(PINBALL_LEVELS)[..., None]
    ).mean()


@pytest.fixture(autouse=True)
def few_landmarks(monkeypatch):
    monkeypatch.setattr(fit_options, "_MAX_LANDMARKS", 64)
    monkeypatch.setattr(fitting, "_LENGTHSCALE_ROWS", 150)


@pytest.mark.parametrize("detrend", [False, True])
def test_neighbours_catch_what_landmarks_miss(detrend, tmp_path):
    x, y = draw(5000, 1)
    queries, truth = draw(1000, 2)
    model = km.ConditionalEmbedding(detrend=detrend).fit(x, y)
    plain = km.ConditionalEmbedding(detrend=detrend, features=km.Nystrom(64)).fit(x, y)
    assert loss(model, queries, truth) < 0.6 * loss(plain, queries, truth)
    answers = model.predict_distribution(queries)
    low, high = answers.interval(0.9).T
    assert 0.86 < np.mean((low <= truth) & (truth <= high)) < 0.94
    # Quantiles are not calibrated, so they show whether blending took the responses' spread.
    quartiles = answers.quantile([0.25, 0.75])
    assert 0.44 < np.mean((quartiles[:, 0] <= truth) & (truth <= quartiles[:, 1])) < 0.56

    model.save(tmp_path / "model")
    for copy in km.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_allclose(copy.predict(queries[:7]), answers.mean()[:7], atol=1e-6)
        found = copy.predict_distribution(queries[:7]).quantile([0.25, 0.75])
        np.testing.assert_allclose(found, quartiles[:7], atol=1e-5)


def test_offsets_are_shared_and_spare_common_values():
    x, y = draw(2000, 1)
    y = np.maximum(y, 0)[:, None]
    shares = neighbours._draw_blend_shares(x, y)
    means = shares @ y
    sizes = np.abs(neighbours._response_offsets(shares, y))
    assert not sizes[means == 0].any()
    assert (means - sizes >= 0).all()
    is_inside = (means > 0.5) & (means < 2.5)
    assert sizes[is_inside].min() > 0
    assert len(np.unique(sizes[is_inside])) < is_inside.sum() / 20


@pytest.mark.parametrize("n_responses", [1, 2])
def test_the_rows_weights_give_the_answers(n_responses):
    x, y = draw(5000, 1)
    y = np.c_[y, -2 * y + x[:, 1]][:, :n_responses]
    weights = np.random.default_rng(0).integers(0, 3, len(x))
    model = km.ConditionalEmbedding(detrend=False).fit(x, y, weights)
    assert model._machine.neighbours is not None
    answers = model.predict_distribution(draw(40, 2)[0])
    row_weights = np.asarray(answers.weights())
    np.testing.assert_allclose(row_weights.sum(axis=1), 1, atol=1e-4)
    assert not row_weights[:, weights == 0].any()
    assert np.abs(row_weights @ y - answers.mean()).mean() < 0.03
    ratios = answers.diagnostics.effective_size * np.square(row_weights).sum(axis=1)
    assert 0.75 < ratios.median() < 1.33


def test_replicates_do_not_pass_for_fine_detail():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(1200), 4)
    x = rng.uniform(size=(1200, 3))[groups] + 1e-3 * rng.normal(size=(4800, 3))
    y = x[:, 0] + rng.normal(size=1200)[groups]
    assert km.ConditionalEmbedding().fit(x, y)._machine.neighbours is not None
    assert km.ConditionalEmbedding().fit(x, y, groups=groups)._machine.neighbours is None


@pytest.mark.parametrize("jitter", [0, 1e-5])
def test_a_heap_of_rows_is_not_answered_from_a_few_of_them(jitter):
    x, y = draw(5000, 1)
    rng = np.random.default_rng(0)
    x[:1500] = [-30, 0.5] + jitter * rng.normal(size=(1500, 2))
    y[:1500] = rng.normal(size=1500)
    model = km.ConditionalEmbedding().fit(x, y)
    assert model._machine.neighbours is not None
    answers = model.predict_distribution([[-30, 0.5]])
    assert abs(answers.mean()[0] - y[:1500].mean()) < 0.03
    assert answers.diagnostics.effective_size[0] > 1000


def test_shares_are_the_formulas():
    rng = np.random.default_rng(0)
    x, weights, queries = rng.normal(size=(90, 2)), rng.random(90), rng.normal(size=(5, 2))
    units = np.array([0.5, 2.0])
    squared = cdist(queries / units, x / units, "sqeuclidean")
    closeness = 1 / (1 + squared) ** 2
    edges = np.sort(closeness)[:, [-32]]
    counts = weights * np.maximum(closeness - edges, 0)
    found = neighbours.Neighbours(x, x, weights, units, np.array([0.7]))
    np.testing.assert_allclose(
        found.shares(queries).toarray(), counts / (0.7 + 4 * edges + counts.sum(1)[:, None])
    )
    assert found.shares(np.array([[1e300, 0]])).sum() < 1e-100


def test_the_metrics_gradient():
    rng = np.random.default_rng(0)
    shapes = [(20, 6, 3), (20, 6), (20, 6, 4), (20, 4), 20]
    arguments = [rng.random(shape) for shape in shapes]
    logs = rng.normal(size=4)
    values = [
        neighbours._objective(logs + 1e-6 * step, *arguments)[0]
        for step in np.r_[np.eye(4), -np.eye(4)]
    ]
    expected = np.subtract(values[:4], values[4:]) / 2e-6
    np.testing.assert_allclose(neighbours._objective(logs, *arguments)[1], expected, atol=1e-5)
