import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import pdist
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

import kmedist as km
from kmedist.errors import withholding_warnings
from tests.reference import random_bags, spread_bags

ODD = ("$a^$", "_b")


@pytest.fixture(scope="module")
def bags():
    return spread_bags(0, classes=ODD)


@pytest.fixture(scope="module")
def model(bags):
    return km.SMMClassifier(level2=None, solver="distributed").fit(bags)


def texts(items):
    return [each.get_text() for each in items]


def test_a_plot_draws_on_the_axes_given_and_shows_text_as_it_is(bags):
    ax = plt.subplots()[1]
    assert km.plot.bag_map(bags, ax=ax) is ax
    ax.figure.canvas.draw()
    assert texts(ax.get_legend().get_texts()) == [r"\$a^\$", " _b"]


@pytest.mark.parametrize("make", [lambda: km.SMMClassifier(level2=None), km.SMMClassifier, SVC])
def test_the_boundary_lies_between_the_classes(make):
    means = np.c_[np.repeat([-2.0, 4.0], 10), np.tile(np.linspace(-1, 1, 10), 2)]
    stars = km.Gaussians(means, np.full(20, 0.2), labels=means[:, 0] > 0)
    fitted = make().fit(means if make is SVC else stars, stars.labels)
    line = km.plot.decision_boundary(fitted, stars).collections[1].get_paths()[0].vertices
    np.testing.assert_allclose(line[:, 0], 1, atol=0.1)


def test_a_nonlinear_boundary_is_for_bags_of_the_usual_shape():
    rng, y = np.random.default_rng(0), np.arange(30) % 2
    bags = km.Bags.from_arrays(
        rng.normal(size=(30, 80, 2)) + 2 * y[:, None, None] * [1, 0], labels=y
    )
    line = (
        km.plot.decision_boundary(km.SMMClassifier().fit(bags), bags)
        .collections[1]
        .get_paths()[0]
        .vertices
    )
    np.testing.assert_allclose(line[np.abs(line[:, 1]) < 0.5, 0], 1, atol=0.3)


def test_the_heatmap_is_the_gram_matrix_in_order_of_label(bags):
    matrix, order = km.gram(bags), np.argsort(bags.labels, kind="stable")
    np.testing.assert_array_equal(
        km.plot.gram_heatmap(matrix).images[0].get_array(),
        np.asarray(matrix.values)[order][:, order],
    )
    shown = km.plot.gram_heatmap(bags, distances=True).images[0].get_array()
    np.testing.assert_allclose(shown, km.mmd(bags[order]), atol=2e-3)
    assert km.plot.gram_heatmap(km.gram(bags[:5], bags[5:12])).images[0].get_array().shape == (5, 7)


def test_a_heatmap_without_labels_gathers_like_bags():
    kinds = np.arange(12) % 2
    arrays = np.random.default_rng(0).normal(3 * kinds[:, None, None], 1, (12, 20, 2))
    ax = km.plot.gram_heatmap(arrays, distances=True)
    order = [int(label.get_text()) for label in ax.get_yticklabels()]
    assert np.count_nonzero(np.diff(kinds[order])) == 1
    np.testing.assert_allclose(ax.images[0].get_array(), km.mmd(arrays)[order][:, order], atol=2e-3)


def test_the_map_is_coloured_by_any_column():
    meta = pd.DataFrame({"site": ["b", "a", None] * 4, "age": np.linspace(20, 80, 12)})
    meta["day"] = pd.date_range("2020-01-01", periods=12)
    bags = km.Bags.from_arrays(np.random.default_rng(0).normal(size=(12, 9, 2)), meta=meta)
    ax = km.plot.bag_map(bags, color="site")
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a", "b", "missing"]
    colours = ax.collections[-1].get_facecolors()
    assert len(np.unique(colours, axis=0)) == 3
    np.testing.assert_array_equal(colours[:3], colours[3:6])
    for name in ("age", "day"):
        assert km.plot.bag_map(bags, color=name).figure.axes[-1].get_ylabel() == name
    with pytest.raises(km.KmedistError, match="no column 'sight'.*'site'"):
        km.plot.bag_map(bags, color="sight")


def test_the_map_keeps_distances_that_fit_a_plane():
    x = np.random.default_rng(0).normal(size=(30, 2))
    places = km.plot.bag_map(km.gram(x, kernel="linear")).collections[-1].get_offsets()
    np.testing.assert_allclose(pdist(places), pdist(x), atol=1e-9)


def test_large_data_is_sampled_and_says_so():
    ax = km.plot.gram_heatmap(random_bags(0, 400, most=3))
    assert (ax.images[0].get_array().shape, ax.get_title("right")) == (
        (300, 300),
        "300 of 400 bags",
    )


@pytest.mark.parametrize("kind", [km.SMMSearchCV, GridSearchCV])
def test_tuning_shows_each_mean_score(bags, kind):
    grid = {"C": [1e-4, 1, 10], "kernel__lengthscale": [0.01, 2.0]}
    with withholding_warnings():
        search = kind(km.SMMClassifier(calibrate=False), grid, cv=2, scoring="accuracy").fit(
            bags[:12], bags.labels[:12]
        )
    shown = km.plot.tuning(search).images[0].get_array()
    np.testing.assert_allclose(shown, search.cv_results_["mean_test_score"].reshape(3, 2).T)
    np.testing.assert_allclose(km.plot.tuning(search, y="C").images[0].get_array(), shown.T)


def test_convergence_ends_at_the_reported_gap_and_survives_a_store(model, tmp_path):
    model.save(tmp_path / "m")
    gaps = km.plot.convergence(km.load(tmp_path / "m")).lines[0].get_ydata()
    assert (len(gaps), gaps[-1]) == (model.n_iter_ + 1, max(model.duality_gap_, 1e-16))


@pytest.mark.parametrize("positive", [0, 1])
def test_roc_and_confusion_agree_with_the_metrics(positive):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(120, 2))
    weighted = km.Bags(
        x,
        np.arange(121),
        labels=1 * (x[:, 0] > rng.normal(size=120)),
        bag_weights=rng.integers(1, 4, 120),
    )
    found = km.evaluate(km.SMMClassifier(C=1), weighted, positive=positive, repeats=2, folds=2)
    curve = km.plot.roc(found).lines[0]
    assert np.trapezoid(curve.get_ydata(), curve.get_xdata()) == pytest.approx(
        found.metrics["roc_auc"], abs=3e-3
    )
    counts = np.array(texts(km.plot.confusion(found).texts), float).reshape(2, 2)
    assert np.trace(counts) / counts.sum() == pytest.approx(found.metrics["accuracy"])
    with pytest.raises(km.KmedistError, match="not suit.* classification. Use roc or confusion"):
        km.plot.residuals(found)


def test_residuals_are_those_of_the_output_named():
    x = np.random.default_rng(0).normal(size=(40, 2))
    found = km.evaluate(km.SMMRegressor(C=1), x, x * [1, 100], folds=2, baselines=[])
    dots = km.plot.residuals(found, target="y1").collections[0].get_offsets()
    np.testing.assert_allclose(dots.sum(axis=1), 100 * x[:, 1])


def test_contributions_average_to_the_score(bags, model):
    dots = km.plot.contributions(model, bags, bag=3, columns=["v", "u"]).collections[0]
    assert dots.get_array().mean() == pytest.approx(model.decision_function(bags[[3]])[0], abs=1e-4)
    np.testing.assert_allclose(
        np.sort(dots.get_offsets(), axis=0), np.sort(bags[3][:, ::-1], axis=0)
    )
    with pytest.raises(km.KmedistError, match="no column 'w'"):
        km.plot.contributions(model, bags, columns=["u", "w"])


def slide(x, y):
    values = np.random.default_rng(0).normal(size=(len(x), 2))
    frame = pd.DataFrame(values, columns=["u", "v"]).assign(bag="s", x=x, y=y, stain="HE")
    return km.read_bags(frame, bag="bag", keep=["x", "y", "stain"])


def test_patches_on_a_grid_are_tiles_and_none_is_left_out(model):
    y, x = np.divmod(np.arange(6000), 100)
    # The second piece of tissue has a grid of its own.
    patches = slide(256 * x + 1000 * (x > 60), 256 * y + 77 * (x > 60))
    ax = km.plot.contributions(model, patches, columns=["x", "y"])
    points = model.explain(patches).points.set_index(["x", "y"])
    [tiles] = ax.collections
    corners = np.array([path.vertices[:4] for path in tiles.get_paths()])
    assert corners.shape[0] == 6000
    assert (np.ptp(corners, axis=1) == 256).all()
    places = list(map(tuple, corners.mean(axis=1).astype(int)))
    np.testing.assert_allclose(tiles.get_array(), points.score.loc[places])
    assert (ax.get_xlabel(), ax.get_ylabel(), ax.yaxis_inverted()) == ("x", "y", True)


def test_scattered_positions_are_dots_with_the_strongest_among_them(model):
    x, y = np.random.default_rng(1).random((2, 20_000))
    cells = slide(x, y)
    [dots] = km.plot.contributions(model, cells, columns=["x", "y"]).collections
    scores = model.explain(cells).points.score.to_numpy()
    strongest = np.argsort(np.abs(scores - np.median(scores)))[-20:]
    assert len(dots.get_offsets()) == 5000
    assert np.isin(x[strongest].astype("f4"), dots.get_offsets()[:, 0].astype("f4")).all()
    with pytest.raises(km.KmedistError, match="'stain' holds no numbers"):
        km.plot.contributions(model, cells, columns=["x", "stain"])


@pytest.mark.parametrize("outputs", [1, 2])
def test_densities_integrate_to_one_and_fans_follow_the_median(outputs):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 1))
    y = x + rng.normal(size=(150, outputs))
    found = km.ConditionalEmbedding(km.RBF(1.0)).fit(x, y).predict_distribution(x)
    lines = km.plot.densities(found, target=outputs - 1).lines
    np.testing.assert_allclose(
        [np.trapezoid(each.get_ydata(), each.get_xdata()) for each in lines], [1] * 6, atol=0.01
    )
    median = km.plot.quantile_fan(found, x, y, target=outputs - 1).lines[0].get_ydata()
    np.testing.assert_allclose(median, found.quantile(0.5)[np.argsort(x[:, 0]), -1])
    with pytest.raises(km.KmedistError, match="150 queries"):
        km.plot.quantile_fan(found, x[1:])


def test_squashed_sets_lie_over_their_source(bags):
    x = bags.samples
    for summary, source, points, behind in [
        (coreset := km.squash_rows(x, 20), x, coreset.points, x),
        (small := km.squash_bags(bags, 5), bags, small[0], bags[0]),
    ]:
        grey, dots = km.plot.squashed(summary, source).collections
        np.testing.assert_array_equal(dots.get_offsets(), points)
        np.testing.assert_array_equal(grey.get_offsets(), behind)


def test_a_raw_source_is_drawn_with_its_summarys_transform():
    frame = pd.DataFrame(np.random.default_rng(0).uniform(1, 99, (40, 2)), columns=["x", "z"])
    summary = km.squash_rows(km.read_table(frame, transform="log1p"), 10)
    grey, _ = km.plot.squashed(summary, km.read_table(frame)).collections
    np.testing.assert_allclose(grey.get_offsets(), np.log1p(frame), rtol=1e-6)


@pytest.mark.parametrize("name", km.plot.__all__)
def test_the_wrong_object_is_refused(name, bags):
    with pytest.raises(km.KmedistError):
        getattr(km.plot, name)("text", *[bags] * (name in ("decision_boundary", "contributions")))


def test_notebook_views_escape_text(model):
    odd = spread_bags(0, 6, classes=("<b>x</b>", "y"))
    for view in (
        odd._repr_html_(),
        km.embed(odd)._repr_html_(),
        km.SMMClassifier().fit(odd).explain(odd)._repr_html_(),
    ):
        assert "<b>x</b>" not in view
    assert "&lt;b&gt;x&lt;/b&gt;" in odd._repr_html_()
    assert "duality_gap" in model._repr_mimebundle_()["text/html"]
