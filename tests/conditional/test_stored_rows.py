"""A stored conditional model gives back no training row, unless the exact kernel was asked for."""

import pickle

import numpy as np
import pytest
import zarr
from scipy.spatial.distance import cdist

import kmedist as km
from kmedist.conditional import fit_options, fitting, neighbours
from kmedist.conditional.basis import ProductFeatures
from kmedist.conditional.scoring import score_on_test

pytestmark = pytest.mark.filterwarnings("ignore:.*(off the exact kernel|far from the training)")


def draw(n, n_responses):
    """The response has detail that is too fine for a few landmarks."""
    rng = np.random.default_rng(n)
    x = rng.normal([50, 120, 5], [10, 15, 1], (n, 3))
    y = (
        1000 * x[:, :n_responses]
        + 2e4 * np.sin(x[:, :1] * 3)
        + rng.normal(0, 300, (n, n_responses))
    )
    return x, y


def stored_arrays(model, path):
    model.save(path)
    root = zarr.open_group(path, mode="r")
    arrays = {name: each[...] for name, each in root[root.attrs["kmedist"]["current"]].arrays()}
    anchors = arrays["conditional_anchors"] * arrays["conditional_units"]
    return arrays | {"anchors": anchors + arrays["conditional_center"]}


def count_found(rows, arrays):
    width = rows.shape[1]
    tables = [each.reshape(-1, width) for each in arrays.values() if each.shape[-1] == width]
    return (cdist(rows, np.vstack(tables), "chebyshev").min(axis=1) < 1e-5).sum()


@pytest.mark.parametrize(
    ("n", "n_responses", "kernel"),
    [(30, 1, "rbf"), (30, 2, "laplacian_l1"), (201, 1, "laplacian_l1"), (2500, 2, "auto")],
)
def test_no_row_is_stored_and_the_store_answers_alike(
    n, n_responses, kernel, tmp_path, monkeypatch
):
    monkeypatch.setattr(fit_options, "_MAX_LANDMARKS", 64)
    monkeypatch.setattr(fitting, "_LENGTHSCALE_ROWS", 150)
    monkeypatch.setattr(fitting, "_ENOUGH_HELD_OUT", 400)
    x, y = draw(n, n_responses)
    # Copies must not make up a group by themselves.
    x[1:3] = x[0]
    model = km.ConditionalEmbedding(kernel, detrend=False).fit(x, y)
    arrays = stored_arrays(model, tmp_path / "model")
    assert ("conditional_neighbour_x" in arrays) == (n == 2500)
    assert count_found(x, arrays) == count_found(y, arrays) == 0
    assert "holds" not in model.facts()
    pickled = pickle.dumps(model)
    assert not any(row.tobytes() in pickled for row in x[:30])

    answers = model.predict_distribution(x[:20])
    loaded = km.load(tmp_path / "model").predict_distribution(x[:20])
    np.testing.assert_allclose(loaded.quantile([0.1, 0.9]), answers.quantile([0.1, 0.9]))
    np.testing.assert_allclose(answers.weights().sum(axis=1), 1, atol=1e-3)
    with pytest.raises(km.KmedistError, match="features='exact'"):
        loaded.weights()


def test_no_atom_belongs_to_one_row():
    x, y = draw(60, 1)
    readout = km.ConditionalEmbedding("rbf", detrend=False).fit(x, y)._machine.readout
    assert len(readout.masses) < 25
    assert readout.masses @ readout.marginal.values == pytest.approx(y.mean())
    assert readout.masses[1:-1].min() > 1.2 / 60


def test_the_embeddings_of_bags_are_not_stored(tmp_path):
    x, y = draw(40, 1)
    bags = km.Bags.from_arrays([x[:2], *x[1:, None]])
    model = km.ConditionalEmbedding(features=km.RandomFeatures(64)).fit(bags, y)
    arrays = stored_arrays(model, tmp_path / "model")
    assert (
        count_found(np.asarray(model._rows_of(model._open(bags))), arrays)
        == count_found(y, arrays)
        == 0
    )


def test_the_exact_kernel_keeps_the_rows_and_says_so(tmp_path):
    x, y = draw(30, 1)
    model = km.ConditionalEmbedding("rbf", features="exact").fit(x, y)
    assert count_found(x, stored_arrays(model, tmp_path / "model")) == 30
    loaded = km.load(tmp_path / "model")
    assert "training rows" in loaded.facts()["holds"]
    assert loaded.predict_distribution(x[:2]).weights().shape == (2, 30)


def test_a_blend_is_at_most_half_of_any_row_or_its_copies():
    x, y = draw(200, 1)
    shares = neighbours._draw_blend_shares(x.repeat(3, axis=0), y.repeat(3, axis=0)).toarray()
    by_row = shares.reshape(-1, 200, 3).sum(axis=2)
    assert by_row.max() <= 0.5
    assert ((by_row > 0.15).sum(axis=1) == 3).all()
    np.testing.assert_allclose(by_row.sum(axis=1), 1)


def test_products_approximate_the_l1_kernel():
    x, _ = draw(400, 1)
    lengthscales = np.array([20.0, 60, 3])
    features = ProductFeatures.fitted(x, lengthscales, 2048, 0)(x)
    exact = np.exp(-cdist(x / lengthscales, x / lengthscales, "cityblock"))
    assert np.abs(features @ features.T - exact).mean() < 0.005


def test_a_stored_model_is_not_scored_on_its_training_rows(tmp_path):
    x, y = draw(60, 1)
    km.ConditionalEmbedding("rbf").fit(x[:40], y[:40]).save(tmp_path / "model")
    table = km.Bags(x, np.arange(61), labels=y)
    with pytest.warns(km.KmedistWarning, match="40 of 60 rows are left out"):
        tested = score_on_test(km.load(tmp_path / "model"), table, seed=0).tested
    np.testing.assert_array_equal(tested.x, x[40:])
