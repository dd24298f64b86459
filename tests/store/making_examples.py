"""A small store of every kind that each format brought, from generated data.

`python -m tests.store.making_examples` makes the archives that are missing. An archive is made
once, and never again: it stands for what users have stored.
"""

import json
import shutil
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import kmedist as km
from kmedist.models.conditional import options
from tests.readers.test_fcs import data_set

HERE = Path(__file__).parent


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
    with patch.object(options, "_MOST_LANDMARKS", 64):
        km.ConditionalEmbedding().fit(x, y).save("with_neighbours")
    assert any(Path("with_neighbours").glob("*/conditional_neighbour_x"))


# Each archive's name begins with its format.
WRITERS = {
    "format-1": write_format_1,
    "format-2": write_format_2,
    "format-2-recipes": write_format_2_recipes,
}


def rows(d, n=12):
    """The same on every machine and with every NumPy. The first column has three values."""
    return np.c_[np.arange(n) % 3, np.sin(np.arange(n * (d - 1))).reshape(n, -1)]


def observed(name):
    """What a user sees of a store in the current folder."""
    thing, bags = km.load(name), km.load("bags")
    if not hasattr(thing, "fit"):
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


if __name__ == "__main__":
    for name, write in WRITERS.items():
        if (HERE / f"{name}.zip").exists():
            continue
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            write()
            stores = sorted(path.name for path in Path().iterdir() if path.is_dir())
            Path("expected.json").write_text(json.dumps({each: observed(each) for each in stores}))
            shutil.make_archive(str(HERE / name), "zip")
