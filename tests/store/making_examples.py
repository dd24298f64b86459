"""A small store of every kind that each format brought, from generated data.

`python -m tests.store.making_examples` makes the archives that are missing. An archive is made
once, by the release that brought its format, and never again: it stands for what users have stored.
"""

import json
import shutil
import tempfile
import warnings
from contextlib import chdir
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
from sklearn.base import clone

import kmedist as km
from kmedist.conditional import fit_options
from tests.events import orders_and_labels
from tests.read.test_fcs import data_set

HERE = Path(__file__).parent
# A model whose name begins so is observed on new.csv, which it reads by its own recipe.
_READS_FILES = "on_files_"


def write_format_1():
    rng, y = np.random.default_rng(0), np.arange(16) % 2
    frame = pd.DataFrame(
        rng.normal(size=(96, 2)) * np.repeat(1 + y, 6)[:, None], columns=["u", "v"]
    )
    frame = frame.assign(
        bag=np.repeat([f"b{i}" for i in range(16)], 6), w=rng.random(96), note="né"
    )
    frame.to_csv("cells.csv", index=False)
    people = pd.DataFrame(
        {
            "bag": frame["bag"].unique(),
            "y": np.where(y, "wide", "narrow"),
            "site": np.arange(16) // 2,
        }
    )
    roles = {
        "bag": "bag",
        "label": "y",
        "group": "site",
        "weight": "w",
        "keep": "note",
        "transform": "arcsinh:2",
    }
    bags = km.read_bags("cells.csv", label_table=people.assign(age=rng.random(16)), **roles)
    x, few, level = rng.normal(size=(60, 2)), km.Nystrom(8), y + rng.random(16)
    bags.save("bags")
    bags[:9].save("appended")
    bags[9:].save("appended", append=True)
    km.Bags.from_counts(rng.integers(1, 4, (3, 5)), x[:5], bag_weights=[1, 2, 3]).save("words")
    km.Gaussians.from_bags(bags).save("gaussians")
    km.embed(bags, features=few, store="nystrom")
    km.embed(bags, kernel="matern", features=km.RandomFeatures(64), store="random")
    km.embed(bags, features=km.RandomFeatures(64, method="structured"), store="structured")
    km.gram(bags, level2="rbf", store="gram")
    km.squash_rows(x, 6, strata=x[:, 0] > 0, store="coreset")
    km.squash_bags(bags, 3, store="squashed_bags")
    km.squash_supervised(x, x[:, 0] > 0, 8, kernel=km.RBF(1.0), store="squashed_gaussians")
    models = {
        "classifier": km.SMMClassifier().fit(km.load("nystrom")),
        "exact_classifier": km.SMMClassifier(features=None).fit(bags),
        "gram_classifier": km.SMMClassifier().fit(km.load("gram")),
        "regressor": km.SMMRegressor(features=few).fit(bags, np.c_[level, -level]),
        "ranker": km.SMMRanker(features=few, level2=None).fit(bags, level),
        "one_class": km.OneClassSMM(features=few).fit(bags),
        "search": km.SMMSearchCV(
            km.SMMClassifier(features=few), {"kernel_scale": [1, 2], "C": [1, 9]}
        ).fit(bags),
        "mean_embedding": km.MeanEmbedding("polynomial", few).fit(bags),
        "context": km.DomainContext(0, features=few).fit(rows(3)),
        "conditional": km.ConditionalEmbedding(detrend=True).fit(
            x, x.sum(axis=1) + rng.normal(size=60)
        ),
        "large_conditional": km.ConditionalEmbedding(km.RBF(2.0), features=few).fit(
            rows(2, 5000), rows(2, 5000)[:, 1] ** 2
        ),
        "bag_conditional": km.ConditionalEmbedding(features=few).fit(bags, level),
    }
    for name, model in models.items():
        model.save(name)
    Path("cells.csv").unlink()


def write_format_2():
    """The kinds that hold views, and the bags that they are observed on."""
    rng = np.random.default_rng(0)
    y = np.arange(12) % 2
    level = y + rng.random(12)
    meta = pd.DataFrame({"age": np.r_[np.nan, level[1:] ** 2], "sex": ["F", "M", "M"] * 4})
    # Few distinct points give few landmarks, which keeps the archive small.
    arrays = [rng.integers(-1 - label, 2 + label, (8, 2)) / 2 for label in y]
    bags = km.Bags.from_arrays(
        arrays, labels=np.where(y, "wide", "narrow"), columns=["u", "v"], meta=meta
    )
    bags.save("bags")
    km.embed(bags, features="views", store="views")
    km.gram(bags, features="views", store="gram_of_views")
    km.AutoSMMClassifier().fit(km.load("views")).save("auto_classifier")
    km.AutoSMMRegressor().fit(bags, np.c_[level, -level]).save("auto_regressor")
    km.AutoSMMClassifier(covariates=["age", "sex", "size"]).fit(bags).save("with_covariates")
    km.SMMClassifier(features=km.Nystrom(8)).fit(bags).save("with_novelty")
    km.OneClassSMM(features="views").fit(bags).save("one_class")


def write_format_2_recipes():
    """The later steps of recipes, beside the files that they read; and a model with neighbours."""
    rng = np.random.default_rng(0)
    n = 1200
    times = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(n) * 7, "min")
    frame = pd.DataFrame({"time": times, "shop": np.arange(n) % 2, "code": np.arange(n) % 1100})
    frame["price"] = np.where(np.arange(n) % 9, rng.integers(1, 9, n), np.nan)
    frame["sold"] = rng.integers(0, 5, n)
    frame.to_csv("bags.csv", index=False)
    reading = {"bag": "shop", "window": "time:1D", "label": "sold", "label_from": "mean"}
    reading |= {"dates": "time", "missing": "indicate", "categorical": "code"}
    bags = km.read_bags("bags.csv", **reading)
    bags.save("bags")
    km.SMMRegressor(features=km.Nystrom(8)).fit(bags).save("regressor")
    Path("compensated.fcs").write_bytes(data_set({"SPILL": "2,FL1,FL2,1,0.2,0.1,1"}))
    km.read_bags("compensated.fcs", compensate=True).save("compensated")

    x = rows(2, 3000)
    y = rng.normal(size=200)[(100 * (x[:, 1] + 1)).astype(int)] + 0.2 * rng.normal(size=len(x))
    with patch.object(fit_options, "_MAX_LANDMARKS", 64):
        km.ConditionalEmbedding().fit(x, y).save("with_neighbours")
    assert any(Path("with_neighbours").glob("*/conditional_neighbour_x"))


def write_models():
    """Models of every route, each beside the raw file that it was fitted on and a new one."""
    for name, seed in (("old", 0), ("new", 1)):
        _cells(seed).to_csv(f"{name}.csv", index=False)
    # A row number, a column with one value in each bag, and text are among these measurements.
    reading = {"bag": "bag", "exclude": ["kind", "level"], "transform": {"u": "arcsinh:2"}}
    reading_all = reading | {"exclude": "level", "label": "kind"}
    bags = km.read_bags("old.csv", **reading_all)
    people = _cells(0).groupby("bag", as_index=False)[["kind", "level"]].first()
    people["age"] = people["level"] ** 2
    people["sex"] = ["F", "M"] * 12
    people.to_csv("people.csv", index=False)
    reading |= {"label_table": people, "columns": ["u", "v"], "exclude": None}
    classes = km.read_bags("old.csv", **reading, label="kind")
    levels = km.read_bags("old.csv", **reading, label="level")
    few = km.Nystrom(8)
    logistic = km.SMMClassifier(features=few, loss="logistic")
    bags.save("bags")
    models = {
        "every_column": km.SMMClassifier(features=few).fit(bags),
        "auto_of_every_column": km.AutoSMMClassifier().fit(bags[:12]),
        "auto_classes": km.AutoSMMClassifier(covariates=["age", "sex", "size"]).fit(classes),
        "auto_levels": km.AutoSMMRegressor(covariates=["age", "sex"]).fit(levels),
        "logistic": clone(logistic).fit(classes),
        "logistic_search": km.SMMSearchCV(logistic, {"C": [1, 9]}).fit(classes),
        "exact_classes": km.SMMClassifier(features=None).fit(classes),
        "exact_levels": km.SMMRegressor(features=None).fit(levels),
        "exact_one_class": km.OneClassSMM(features=None).fit(classes),
        "levels": km.SMMRegressor(features=few).fit(levels),
        "ranks": km.SMMRanker(features=few).fit(levels),
        "anomalies": km.OneClassSMM(features=few, contamination=0.2).fit(classes),
        "anomalies_of_views": km.OneClassSMM(features="views").fit(classes),
        "conditional_of_bags": km.ConditionalEmbedding(features=few).fit(levels),
    }
    for name, model in models.items():
        model.save(f"{_READS_FILES}{name}")
    x = rows(2, 80)
    y = x[:, 1] + np.cos(np.arange(80) * 7) / 4
    km.ConditionalEmbedding().fit(x, y).save("small_conditional")
    km.ConditionalEmbedding(detrend=False).fit(x, y.round()).save("conditional_of_counts")


def _cells(seed):
    """A table of 24 bags. Its few distinct points give few landmarks, and so a small archive."""
    rng = np.random.default_rng(seed)
    bag = np.repeat(np.arange(24), rng.integers(6, 12, 24))
    kind = bag % 3
    return pd.DataFrame(
        {
            "row": np.arange(len(bag)),
            "bag": [f"b{i:02}" for i in bag],
            "slide": np.where(bag % 4, "left", "right"),
            "dose": rng.integers(1, 4, 24)[bag] / 2,
            "u": rng.integers(-1 - kind, 2 + kind) / 2,
            "v": rng.integers(0, 3, len(bag)),
            "kind": np.array(["low", "middle", "high"])[kind],
            "level": (np.arange(24) % 3 + rng.random(24).round(2))[bag],
        }
    )


def write_wide():
    """The bases that learn from labels, and the projection that wide bags get."""
    rng = np.random.default_rng(0)
    y = np.arange(12) % 2
    # Few distinct points give few landmarks, which keeps the archive small.
    kinds = rng.integers(0, 4, (12, 32)).astype(np.float32)
    arrays = [kinds[np.r_[rng.integers(1, 12, 7), 1 - label]] for label in y]
    bags = km.Bags.from_arrays(arrays, labels=y)
    bags.save("bags")
    model = km.AutoSMMClassifier().fit(bags)
    assert {"witnesses", "relevant_features"} <= {basis.kind for basis in model.fit_.machine.bases}
    model.save("auto_classifier")


def write_outcomes():
    """The automatic models of survival, ranks and anomalies, and bags with survival labels."""
    for name, seed in (("old", 0), ("new", 1)):
        _cells(seed).to_csv(f"{name}.csv", index=False)
    people = _cells(0).groupby("bag", as_index=False)[["level"]].first()
    people = people.assign(age=people["level"] ** 2, died=["yes", "yes", "yes", "no"] * 6)
    people.to_csv("people.csv", index=False)
    reading = {"bag": "bag", "label_table": people, "columns": "u", "label": "level"}
    bags = km.read_bags("old.csv", **reading, event="died")
    bags.save("bags")
    km.AutoSMMSurvival(covariates="age").fit(bags).save(f"{_READS_FILES}survival")
    km.AutoSMMRanker().fit(km.read_bags("old.csv", **reading)).save(f"{_READS_FILES}ranks")
    km.AutoOneClassSMM(covariates="age").fit(bags).save(f"{_READS_FILES}anomalies")


def write_events():
    """An appended log of two tables, bags that were cut from it, and aligned batches."""
    orders, labels = orders_and_labels(12)
    tickets = orders[::5].rename(columns={"amount": "hours"}).drop(columns="channel")
    for part in (slice(100), slice(100, None)):
        tables = {"orders": orders[part], "tickets": tickets[part]}
        like = km.load("log") if part.start else None
        km.read_bags(tables, bag="customer", time="when", like=like).save("log", append=True)
    bags = km.read_bags("log", label_table=labels, label="churn", cutoff="as_of", lookback="90D")
    bags.save("bags")
    km.AutoSMMClassifier().fit(bags).save("auto_classifier")

    for name, seed in (("old", 0), ("new", 1)):
        cells = _cells(seed)
        cells["u"] += seed + (cells["slide"] == "left")
        cells.replace({"slide": {"left": f"left {seed}"}}).to_csv(f"{name}.csv", index=False)
    aligned = km.read_bags("old.csv", bag="bag", columns=["u", "v"], label="kind", batch="slide")
    km.SMMClassifier(features=km.Nystrom(8)).fit(aligned).save(f"{_READS_FILES}aligned")


# Each archive's name begins with its format.
WRITERS = {
    "format-1": write_format_1,
    "format-2": write_format_2,
    "format-2-recipes": write_format_2_recipes,
    "format-2-models": write_models,
    "format-3": write_format_1,
    "format-3-views": write_format_2,
    "format-3-recipes": write_format_2_recipes,
    "format-3-models": write_models,
    "format-3-wide": write_wide,
    "format-3-outcomes": write_outcomes,
    "format-3-events": write_events,
}


def rows(d, n=12):
    """The same on every machine and with every NumPy. The first column has three values."""
    return np.c_[np.arange(n) % 3, np.sin(np.arange(n * (d - 1))).reshape(n, -1)]


def observed(name):
    """What a user sees of a store in the current folder."""
    thing, bags = km.load(name), km.load("bags")
    if name.startswith(_READS_FILES):
        found = _observed_on_files(thing)
    elif not hasattr(thing, "fit"):
        wanted = (
            "ids labels groups bag_weights columns samples offsets weights means covariances "
            "values self_kernels"
        )
        wanted += " points indices strata" * isinstance(thing, km.Coreset)
        found = {key: getattr(thing, key, None) for key in wanted.split()}
        found |= dict(getattr(thing, "kept", {})) | dict(getattr(thing, "meta", {}))
        found["mmd"] = (getattr(thing, "fidelity", None) or {}).get("mmd")
        if isinstance(thing, km.Embeddings):
            found["again"] = km.embed(bags[:3], like=thing).values
        for source in Path().glob(f"{name}.*"):
            found["samples"] = thing.samples[::50]
            found["again"] = km.read_bags(source, like=thing).samples[::50]
    elif hasattr(thing, "predict_distribution"):
        answers = thing.predict_distribution(bags if name == "bag_conditional" else rows(2))
        found = {"mean": answers.mean(), "interval": answers.interval(0.5), "pdf": answers.pdf(0.5)}
    else:
        source = {"classifier": "nystrom", "gram_classifier": "gram"}.get(name, "bags")
        data = rows(3) if name == "context" else km.load(source)
        methods = ("predict", "decision_function", "predict_proba", "transform")
        found = {
            method: getattr(thing, method)(data) for method in methods if hasattr(thing, method)
        }
        if name in ("with_covariates", "with_novelty"):
            found["novelty"] = thing.novelty(data.shifted(np.array([0.0, 0.3])))
        found |= (
            {"interval": thing.predict_interval(data, 0.5)}
            if hasattr(thing, "predict_interval")
            else {}
        )
    return {key: np.asarray(values).tolist() for key, values in found.items() if values is not None}


def _observed_on_files(model):
    """What a model says of a raw file's bags, and its scores of bags far from its data."""
    with warnings.catch_warnings(action="ignore", category=km.KmedistWarning):
        people = "people.csv" if getattr(model, "covariates", None) else None
        bags = km.read_bags("new.csv", label_table=people, like=model)
        found = {"samples": bags.samples[::20]}
        if isinstance(model, km.ConditionalEmbedding):
            answers = model.predict_distribution(bags)
            return found | {"mean": answers.mean(), "interval": answers.interval(0.5)}
        if isinstance(model, km.AutoSMMSurvival):
            found["survival"] = model.predict_survival(bags, [0.5, 1.5, 2.5])
        far = bags[:4].shifted(np.full(bags.samples.shape[1], 3.0))
        methods = "predict decision_function predict_proba predict_interval score_samples novelty"
        for method in filter(partial(hasattr, model), methods.split()):
            found[method] = getattr(model, method)(bags)
            found[f"far_{method}"] = getattr(model, method)(far)
    return found


if __name__ == "__main__":
    for name, write in WRITERS.items():
        if (HERE / f"{name}.zip").exists():
            continue
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            write()
            stores = sorted(path.name for path in Path().iterdir() if path.is_dir())
            Path("expected.json").write_text(json.dumps({each: observed(each) for each in stores}))
            shutil.make_archive(str(HERE / name), "zip")
