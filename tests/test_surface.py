"""The Reference, the results' members and the commands' JSON keys are what the code has."""

import numpy as np
import pytest

import kmedist as km
from tests import surface
from tests.reference import long_table, spread_bags

BAGS = "cells.csv --bag bag --label label"
DATA = "path kind n_bags n_samples n_columns columns bag_sizes label_counts n_groups"
SPACE = "kernel features approximation_error"
MODEL = f"path kind estimator task classes outputs columns {SPACE} level2 level2_error"
JSON_KEYS = {
    f"ingest {BAGS} -o bags": f"{DATA} inputs",
    "info bags": DATA,
    "embed bags -o e": f"{DATA} {SPACE}",
    "gram bags -o g": f"{DATA} {SPACE} shape level2 normalize unbiased trace",
    "fit bags --no-auto -o m": f"{MODEL} loss C solver duality_gap n_iter",
    "evaluate bags --folds 2": "estimator task n_bags n_samples n_folds n_repeats classes positive metrics baselines "
    "intervals differences pvalue group_metrics group_intervals views",
    "predict m bags": "task n_bags classes positive predictions",
    "explain m bags": "task n_bags linearised columns bags points",
    "compare bags": "pvalue n_permutations sides sizes n_rows columns regions composition within contrasts",
    "compare bags --details": "pvalue n_permutations sides sizes n_rows columns regions composition within contrasts",
    "compare bags --distances": "shape ids column_ids mmd",
    "conditional cells.csv --columns u --label v --lengthscale 1": f"{MODEL} regularization detrend bandwidth n_rows "
    "n_test metrics baselines inputs",
    "squash cells.csv --columns u,v --size 9 -o c": "path kind n_samples total_weight columns kept kernel model_params "
    "fidelity inputs",
    "report m -o m.html": "path report",
    "doctor": "version n_workers paths",
    "embed bags -o unwritten --dry-run": "plan",
}

NAMES = sorted(set(km.__all__) - {"plot"})


def test_the_reference_is_current_and_has_every_name():
    assert surface.REFERENCE.read_text() == surface.reference(), "run `python -m tests.surface`"
    assert sorted(" ".join(surface.SECTIONS.values()).split()) == NAMES


@pytest.mark.parametrize("name", [*NAMES, *km.plot.__all__])
def test_each_name_has_an_example(name):
    assert ">>>" in getattr(km if name in km.__all__ else km.plot, name).__doc__


def test_results_have_the_members_that_are_listed():
    bags = spread_bags(0, 20, size=10)
    x = np.random.default_rng(0).normal(size=(60, 2))
    y = np.arange(20.0)
    model = km.SMMClassifier().fit(bags)
    conditional = km.ConditionalEmbedding(km.RBF(1.0)).fit(x, x[:, 0])
    things = [
        bags,
        km.embed(bags),
        km.gram(bags),
        km.squash_rows(x, 9),
        km.squash_supervised(x, x[:, 0], 9),
        model,
    ]
    things += [
        kind().fit(bags, y)
        for kind in (km.SMMRegressor, km.SMMRanker, km.OneClassSMM, km.MeanEmbedding)
    ]
    things += [
        km.DomainContext(0).fit(x.round()),
        conditional,
        conditional.predict_distribution(x),
        model.explain(bags),
        km.compare(bags),
    ]
    things += [km.evaluate(model, bags, folds=2), km.SMMSearchCV(model, {"C": [1]}).fit(bags)]
    things += [km.read_table(long_table(bags)), km.two_sample_test(x, x)]
    lacking = [
        (thing, name)
        for thing in things
        for name in surface.members(type(thing))
        if not hasattr(thing, name)
    ]
    assert [name for _, name in lacking] == ["predict_interval"]


def test_the_keys_of_json(cli):
    long_table(spread_bags(0, 12, size=10)).to_csv("cells.csv", index=False)
    for command, keys in JSON_KEYS.items():
        assert sorted(cli(f"{command} --json").json) == sorted([*keys.split(), "warnings"]), command
