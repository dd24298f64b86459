"""A member and an outcome are one file each, and the rest of the package then works with them."""

import runpy
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from kmedist.learn import model
from kmedist.learn.outcomes import OUTCOMES, Classes
from kmedist.learn.stack.bases import BASES
from kmedist.learn.stack.members import MEMBERS
from kmedist.learn.tasks import estimator_for
from kmedist.read.open import as_collection

MEMBER = "the mean of the columns that go with the label"


@pytest.fixture
def extend():
    """Runs a file of extensions/, and afterwards takes back what it registered."""
    assert estimator_for(Classes) is km.SMMClassifier
    registries = [OUTCOMES, BASES, MEMBERS, model.ESTIMATORS]
    before = [set(registry) for registry in registries]
    yield lambda name: runpy.run_path(
        Path(__file__).parent / "extensions" / name, run_name="extension"
    )
    for registry, names in zip(registries, before, strict=True):
        for name in [name for name in registry if name not in names]:
            if registry[name].__module__ == "extension":
                del registry[name]


def wide_bags(seed, effect, n_bags=40, n_columns=60):
    """Bags in which three columns of many move with a number."""
    rng = np.random.default_rng(seed)
    levels = rng.permutation(np.linspace(-1, 1, n_bags))
    points = rng.normal(size=(n_bags, 4, n_columns))
    points[:, :, :3] += effect * levels[:, None, None]
    return points, levels


def write_table(points, labels):
    table = pd.DataFrame(points.reshape(-1, points.shape[2])).add_prefix("x")
    table["bag"] = np.repeat([f"b{i}" for i in range(len(points))], points.shape[1])
    table["y"] = np.repeat(labels, points.shape[1])
    table.to_csv("bags.csv", index=False)


def test_a_member_that_uses_labels_is_weighed_saved_and_explained(extend, tmp_path):
    extend("direction_member.py")
    points, levels = wide_bags(0, effect=1)
    fitted = km.AutoSMMClassifier().fit(points, levels > 0)
    assert fitted.views_["view"][0] == "best_columns"
    fitted.save(tmp_path / "model.zarr")
    loaded = km.load(tmp_path / "model.zarr")
    pd.testing.assert_frame_equal(loaded.views_, fitted.views_)
    scores = loaded.decision_function(points)
    np.testing.assert_array_equal(scores, fitted.decision_function(points))
    shares = loaded.explain(points[:3]).points.groupby("id")["contribution"].sum()
    np.testing.assert_allclose(shares, scores[:3], atol=1e-5)

    del BASES["mean_along"]
    with pytest.raises(km.KmedistError, match="member of the kind 'mean_along'"):
        km.load(tmp_path / "model.zarr")


def test_a_member_that_uses_labels_scores_a_half_on_shuffled_ones(extend):
    extend("direction_member.py")
    areas = []
    losses = []
    for seed in range(6):
        points, levels = wide_bags(seed, effect=0)
        result = km.evaluate(km.AutoSMMClassifier(), points, levels > 0, folds=2, baselines=[])
        areas.append(result.metrics["roc_auc"])
        losses.append(result.details.views.set_index("view")["loss"]["best_columns"])
    assert np.mean(areas) == pytest.approx(0.5, abs=0.1)
    # On the bags that it was fitted to, its loss is about a half.
    assert np.mean(losses) > 1


def test_a_member_is_refitted_for_each_permutation_and_never_sees_a_tested_bag(extend, monkeypatch):
    member = extend("direction_member.py")["BestColumns"]
    calls = []
    fit = member.fit
    monkeypatch.setattr(
        member, "fit", lambda self, *arguments: calls.append(arguments) or fit(self, *arguments)
    )
    points, levels = wide_bags(0, effect=2)
    result = km.evaluate(
        km.AutoSMMClassifier(), points, levels > 0, folds=2, baselines=[], n_permutations=2
    )
    folds = result.predictions["fold"].to_numpy()
    assert all(len(set(folds[rows])) == 1 for rows, _, _ in calls)
    labellings = {tuple(targets[:, 0]) for rows, targets, _ in calls if len(rows) == 20}
    assert len(labellings) == 2 * 3


def test_stored_views_leave_out_a_member_that_needs_points(extend):
    extend("direction_member.py")
    points, levels = wide_bags(0, effect=1)
    views = km.embed(points, features="views")
    with pytest.warns(km.KmedistWarning, match="left out.*best_columns"):
        fitted = km.AutoSMMRegressor().fit(views, levels)
    assert "best_columns" not in fitted.views_["view"].tolist()
    with pytest.raises(km.KmedistError, match="read the points"):
        km.AutoSMMRegressor().fit(points, levels).predict(views)


def test_the_command_and_the_report_take_a_new_member_and_a_new_outcome(extend, cli):
    extend("direction_member.py")
    extend("exceedance_outcome.py")
    write_table(*wide_bags(0, effect=2, n_columns=8))
    flags = "bags.csv --bag bag --label y --task exceedance"
    found = cli(f"evaluate {flags} --folds 2 --n-permutations 4 --report page.html --json").json
    assert found["task"] == "exceedance"
    assert found["metrics"]["upper_half_area"] > 0.9
    assert found["baselines"]["forest_on_summaries"]["upper_half_area"] > 0.8
    assert found["pvalue"] == 0.2
    page = Path("page.html").read_text(encoding="utf-8")
    for words in ("Exceedance", "area for the upper half", "Spread of the scores", MEMBER):
        assert words in page

    assert cli(f"fit {flags} -o model.zarr --json").json["estimator"] == "AutoSMMExceedance"
    table = pd.DataFrame(cli("predict model.zarr bags.csv --label y --json").json["predictions"])
    assert table["score_higher"].corr(table["label"]) > 0.8


@pytest.mark.parametrize("estimator", [km.AutoSMMClassifier(), km.SMMClassifier()], ids=repr)
def test_an_evaluation_converts_its_input_once_and_parses_the_labels_once(estimator, monkeypatch):
    counts = Counter()

    def counting(name, function):
        return lambda *arguments, **options: (
            counts.update([name]) or function(*arguments, **options)
        )

    for name, module in list(sys.modules.items()):
        if name.startswith("kmedist.") and vars(module).get("as_collection") is as_collection:
            monkeypatch.setattr(module, "as_collection", counting("open", as_collection))
    monkeypatch.setattr(Classes, "from_bags", counting("label", Classes.from_bags))
    points, levels = wide_bags(0, effect=1, n_columns=3)
    km.evaluate(estimator, points, levels > 0, folds=2, n_permutations=2)
    assert counts == {"open": 1, "label": 1}
