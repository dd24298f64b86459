"""Every option of every estimator changes the result or is refused, and survives storage."""

import inspect
from functools import cache

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from tests.learn.estimators import AUTOMATIC_KINDS, ESTIMATORS, KERNELS, MACHINE_KINDS, labels_for

pytestmark = pytest.mark.filterwarnings("ignore::kmedist.KmedistWarning")

rng = np.random.default_rng(0)
SPREADS = rng.uniform(0.5, 2, 24)
POINTS = rng.normal(scale=SPREADS[:, None, None], size=(24, 6, 2))
BAGS = km.Bags.from_arrays(
    list(POINTS), ids=[f"bag{i}" for i in range(24)], meta=pd.DataFrame({"age": SPREADS})
)
ROWS = np.c_[np.repeat(np.arange(24), 6), POINTS.reshape(-1, 2)]
PER_BAG = {
    "y": (SPREADS > 1.1).astype(int),
    "sample_weight": rng.uniform(0.2, 3, 24),
    "groups": np.arange(24) // 3,
}
KERNEL_ROUTES = {"features": km.Nystrom(12), "exact": None}
ROUTES = KERNEL_ROUTES | {"stack": "views"}
# test_conditional.py covers the conditional model's options.
NAMES = [name for name in ESTIMATORS if name != "ConditionalEmbedding"]
OTHER_VALUES = {
    "kernel": km.Laplacian(2.0),
    "level2": None,
    "C": 0.05,
    "features": km.RandomFeatures(32),
    "level2_features": km.Nystrom(4),
    "solver": "distributed",
    "loss": "squared_hinge",
    "class_weight": {1: 4.0},
    "covariates": ["age"],
    "calibrate": False,
    "epsilon": 0.3,
    "nu": 0.2,
    "contamination": 0.3,
    "tol": 0.5,
    "max_iter": 1,
    "random_state": 5,
    "dtype": "float64",
    "group": 1,
    "n_components": 5,
    "relative_variance": 3.0,
    "estimator": km.SMMRegressor(C=1.0),
    "param_grid": {"C": [0.1]},
    "cv": 3,
    "scoring": "accuracy",
}
# What an option needs beside it to have any bearing.
SETTINGS = {
    ("SMMRegressor", "epsilon"): {"loss": "epsilon_insensitive"},
    ("SMMRegressor", "solver"): {"loss": "epsilon_insensitive"},
    ("SMMRegressor", "tol"): {"loss": "epsilon_insensitive", "solver": "distributed"},
    ("SMMRegressor", "max_iter"): {"loss": "epsilon_insensitive", "solver": "distributed"},
    ("SMMRanker", "random_state"): {"level2_features": km.Nystrom(4)},
    ("SMMClassifier", "max_iter"): {"solver": "distributed"},
    ("OneClassSMM", "max_iter"): {"solver": "distributed"},
}


def example(name, **options):
    if name == "SMMSearchCV":
        return km.SMMSearchCV(example("SMMClassifier", **options), {"C": [1.0, 5.0]}, cv=2)
    if ESTIMATORS[name] in AUTOMATIC_KINDS:
        return ESTIMATORS[name]()
    model = ESTIMATORS[name](**options)
    fixed = {"C": 3.0, "group": 0}
    return model.set_params(
        **{key: value for key, value in fixed.items() if key in model.get_params()}
    )


def fitted(model, **arguments):
    if isinstance(model, km.DomainContext):
        return model.fit(ROWS)
    arguments = {"y": PER_BAG["y"]} | arguments
    return model.fit(BAGS, **arguments | {"y": labels_for(model, arguments["y"])})


def outcome(model):
    """All that a user can get from a fitted model, as one vector."""
    data = ROWS if isinstance(model, km.DomainContext) else BAGS
    methods = ("predict", "decision_function", "predict_proba", "predict_interval", "transform")
    parts = [getattr(model, method)(data) for method in methods if hasattr(model, method)]
    parts.append(getattr(model, "cv_results_", {}).get("mean_test_score", []))
    return np.concatenate([np.ravel(part) for part in parts])


@cache
def plain_outcome(name, route, **settings):
    """The outcome that an option or argument has to change. Many cases share one."""
    return outcome(fitted(example(name, features=ROUTES[route]).set_params(**settings)))


def routes_of(kind):
    if kind in AUTOMATIC_KINDS:
        return ["stack"]
    return ["features"] if hasattr(kind, "transform") else list(KERNEL_ROUTES)


def cases(parameters_of):
    return [
        (name, route, parameter)
        for name in NAMES
        for route in routes_of(ESTIMATORS[name])
        for parameter in parameters_of(ESTIMATORS[name])
    ]


def per_bag_arguments(kind):
    return [
        name
        for name in inspect.signature(kind.fit).parameters
        if name not in ("self", "X", "y", "pairs", "extra")
    ]


@pytest.mark.parametrize(
    ("name", "route", "option"), cases(lambda kind: inspect.signature(kind).parameters)
)
def test_each_option_counts_and_is_stored(name, route, option, tmp_path):
    settings = SETTINGS.get((name, option), {})
    value = OTHER_VALUES[option]
    if (name, option) == ("SMMRegressor", "loss"):
        value = "epsilon_insensitive"
    model = example(name, features=ROUTES[route]).set_params(**settings)
    changed = fitted(model.set_params(**{option: value}))
    expected = outcome(changed)
    assert not np.array_equal(expected, plain_outcome(name, route, **settings))
    changed.save(tmp_path / "model")
    loaded = km.load(tmp_path / "model")
    assert repr(loaded) == repr(changed)
    np.testing.assert_array_equal(outcome(loaded), expected)


@pytest.mark.parametrize(("name", "route", "argument"), cases(per_bag_arguments))
def test_each_argument_of_fit_counts_and_goes_by_id(name, route, argument):
    # A ranker's only folds are those that choose C.
    settings = {"C": "auto"} if (name, argument) == ("SMMRanker", "groups") else {}
    model = example(name, features=ROUTES[route]).set_params(**settings)
    shuffled = {
        key: pd.Series(PER_BAG[key], BAGS.ids).sample(frac=1, random_state=0)
        for key in ("y", argument)
    }
    expected = outcome(fitted(model, **{argument: PER_BAG[argument]}))
    np.testing.assert_array_equal(outcome(fitted(model, **shuffled)), expected)
    assert not np.array_equal(plain_outcome(name, route, **settings), expected)


@pytest.mark.parametrize("kind", MACHINE_KINDS + AUTOMATIC_KINDS)
def test_score_and_evaluate_go_by_id(kind):
    model = example(kind.__name__, features=km.Nystrom(12))
    shuffled = {
        key: pd.Series(values, BAGS.ids).sample(frac=1, random_state=0)
        for key, values in PER_BAG.items()
    }
    tables = [
        km.evaluate(
            model,
            BAGS,
            labels_for(model, given["y"]),
            groups=given["groups"],
            folds=2,
            baselines=[],
        ).predictions
        for given in (PER_BAG, shuffled)
    ]
    pd.testing.assert_frame_equal(*tables)
    if hasattr(model, "score"):
        expected = fitted(model).score(
            BAGS, labels_for(model, PER_BAG["y"]), PER_BAG["sample_weight"]
        )
        assert (
            model.score(BAGS, labels_for(model, shuffled["y"]), shuffled["sample_weight"])
            == expected
        )


@pytest.mark.parametrize("route", KERNEL_ROUTES)
@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("role", ["kernel", "level2"])
def test_a_scale_stretches_the_kernel_or_is_refused(role, kernel, route):
    model = km.SMMRegressor(C=3.0, features=ROUTES[route]).set_params(**{role: KERNELS[kernel]})
    search = km.SMMSearchCV(model, {f"{role}_scale": [3.0]}, cv=2)
    needs_coordinates = (role, kernel, route) == ("level2", "laplacian_l1", "exact")
    if needs_coordinates or not KERNELS[kernel].has_lengthscale:
        with pytest.raises(km.KmedistError, match=r"no lengthscale|level.2"):
            fitted(search)
        return
    rescaled = getattr(fitted(search).best_estimator_, f"{role}_")
    automatic = getattr(fitted(model), f"{role}_")
    np.testing.assert_allclose(rescaled.lengthscale, 3 * np.array(automatic.lengthscale), rtol=1e-5)


@pytest.mark.parametrize(
    "name", [name for name in NAMES if ESTIMATORS[name] not in AUTOMATIC_KINDS]
)
def test_each_kernel_gives_its_own_result(name):
    outcomes = [
        outcome(fitted(example(name, kernel=kernel, features=km.Nystrom(12))))
        for kernel in KERNELS.values()
    ]
    assert len({values.tobytes() for values in outcomes}) == len(KERNELS)


def test_what_the_data_has_settled_cannot_be_asked_for():
    search = km.SMMSearchCV(km.SMMClassifier(C=1.0), {"level2_scale": [0.5, 2.0]})
    with pytest.raises(km.KmedistError, match="level2_scale cannot vary"):
        search.fit(km.gram(BAGS, level2="rbf"), PER_BAG["y"])
    with pytest.raises(km.KmedistError, match="computed in float32"):
        km.MeanEmbedding(dtype="float64").fit(km.embed(BAGS, features=km.Nystrom(12)))


def test_context_counts_a_weight_as_repeated_rows():
    rows = pd.DataFrame(ROWS, columns=["site", "u", "v"]).assign(
        count=np.arange(len(ROWS)) ** 2 % 5 + 1
    )
    repeated = rows.loc[rows.index.repeat(rows["count"])]
    model = km.DomainContext(kernel=km.RBF(1.5), features=km.RandomFeatures(64), n_components=2)
    weighted = model.fit_transform(km.read_table(rows, group="site", weight="count"))
    expected = model.fit_transform(km.read_table(repeated, group="site", exclude="count"))
    np.testing.assert_allclose(weighted[repeated.index], expected, atol=0.02)
