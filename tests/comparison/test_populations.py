"""Distinct populations that change at once: each is found, and none is merged with another."""

import numpy as np
import pandas as pd
import pytest
from scipy.fft import dct

import kmedist as km
from kmedist.comparison.populations import Populations
from kmedist.report.comparison_page import add_regions_of_labels
from kmedist.report.methods import comparison_methods, evaluation_methods
from kmedist.report.page import Page

TYPES = pd.DataFrame({"CD3": [6, 3, 3], "CD14": [3, 3, 6], "CD69": 3}, ["T", "B", "monocyte"])


def cohort(seed):
    """The ill are older, and have more monocytes, fewer B cells, and more CD69 on T cells."""
    rng = np.random.default_rng(seed)
    people = []
    for run in "ABC":
        gain = rng.uniform(0.5, 2, 3)
        for i in range(16):
            ill = i % 2
            share = rng.uniform(0.05, 0.2) + 0.1 * ill
            weights = [0.6, 0.4 - share, share]
            logs = TYPES.sample(200, replace=True, weights=weights, random_state=rng)
            logs = logs + rng.normal(0, 0.5, logs.shape) + rng.normal(0, 0.1, 3)
            logs.loc["T", "CD69"] += 0.3 * ill
            cells = (gain * np.exp(logs)).reset_index(names="cell_type")
            age = rng.integers(40, 70) + 5 * ill
            people.append(cells.assign(person=f"{run}{i}", run=run, ill=ill, age=age))
    options = {"columns": list(TYPES), "keep": ["cell_type", "age"], "transform": "log1p"}
    cells = pd.concat(people, ignore_index=True)
    return km.read_bags(cells, bag="person", label="ill", batch="run", **options)


@pytest.mark.parametrize(
    ("seed", "options"),
    [(0, {}), (6, {}), (7, {"covariates": "age"}), (1, {"within": "cell_type"})],
)
def test_each_region_is_of_one_type_and_the_monocytes_are_among_them(seed, options):
    result = km.compare(cohort(seed), n_permutations=199, **options)
    main = result.composition.sort_values("share").groupby("region").last()
    assert main["share"].min() > 0.85
    [monocytes] = main.query("category == 'monocyte'").itertuples()
    assert monocytes.recall > 0.6
    assert result.regions["side"][monocytes.Index - 1] == "1"


@pytest.mark.parametrize("scales", [[1, 1], [1, 0.3], [1] * 10])
def test_one_cloud_is_one_population_and_two_are_two(scales):
    rng = np.random.default_rng(0)
    cloud = (rng.normal(size=(8, 500, len(scales))) * scales) @ dct(
        np.eye(len(scales)), norm="ortho"
    )
    for gap, count in ((0, 1), (12, 2)):
        cells = cloud + gap * (np.arange(500) < 150)[:, None]
        found = km.compare(km.Bags.from_arrays(cells, labels=[0, 1] * 4), n_permutations=39).search
        populations = Populations.from_sample(found.atlas.microclusters, found.sample)
        assert populations.codes.max() + 1 == count


def test_the_methods_name_the_batches_and_a_new_cohort_s_page_confirms_nothing(monkeypatch):
    bags = cohort(0)
    model = km.AutoSMMClassifier(covariates="age")
    evaluation = km.evaluate(model, bags, folds=2, n_permutations=19)
    compared = km.compare(bags, covariates="age", n_permutations=39)
    assert "with the covariate age." in evaluation_methods(evaluation)
    assert "We adjusted for age by regression" in comparison_methods(compared)
    for methods in (evaluation_methods(evaluation), comparison_methods(compared)):
        assert "within the batches of 'run'" in methods

    monkeypatch.setattr(Page, "draw", lambda *_, **__: None)
    page = Page.from_summary(evaluation.summarize())
    add_regions_of_labels(page, bags, "ill", None, is_new_cohort=True)
    assert "do not confirm" in page.tables[-1].note
