"""Bags that share a row of the label table are warned of wherever folds could part them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

import kmedist as km

PEOPLE = pd.DataFrame({"person": [f"p{i}" for i in range(8)], "status": [0, 1] * 4})
LABELS = {"label_table": PEOPLE, "label": "status", "label_key": "person"}
MODEL = km.SMMClassifier(C=1.0, features=km.Nystrom(8))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    frames = []
    for person in PEOPLE.person:
        for visit in (1, 2):
            frame = pd.DataFrame({"x": rng.normal(size=5)})
            Path(f"visits/{visit}").mkdir(parents=True, exist_ok=True)
            frame.to_csv(f"visits/{visit}/{person}_{visit}.csv", index=False)
            frames.append(
                frame.assign(person=person, sample=f"{person}_{visit}", visit=visit, error=0.1)
            )
    pd.concat(frames).to_csv("cells.csv", index=False)
    pd.concat(frames).drop_duplicates("sample").to_csv("rows.csv", index=False)
    PEOPLE.to_csv("people.csv", index=False)


READERS = {
    "pattern": lambda **more: km.read_bags(
        "visits/*/*.csv", name_pattern="{person}_{visit}", **LABELS, **more
    ),
    "lone field": lambda **more: km.read_bags(
        "visits/*/*.csv", name_pattern="{person}_*", label_table=PEOPLE, label="status", **more
    ),
    "column": lambda **more: km.read_bags("cells.csv", bag="sample", columns="x", **LABELS, **more),
    "rows": lambda **more: km.read_bags("rows.csv", columns="x", **LABELS, **more),
    "gaussians": lambda **more: km.read_gaussians(
        "rows.csv", errors={"x": "error"}, columns="x", **LABELS, **more
    ),
}


def warned():
    return pytest.warns(km.KmedistWarning, match=r"share a row.*group= \(--group\)")


@pytest.mark.parametrize("reader", READERS)
def test_each_way_to_share_a_row_is_warned_of_after_storage(reader):
    km.embed(READERS[reader](), features=km.Nystrom(8), store="embeddings")
    with warned():
        MODEL.fit(km.load("embeddings"))
    MODEL.fit(READERS[reader](group="person"))


@pytest.mark.parametrize("reader", ["pattern", "column"])
def test_only_groups_that_keep_replicates_together_silence_it(reader):
    bags = READERS[reader]()
    people = np.array([name.rpartition("/")[2][:2] for name in bags.ids])
    km.evaluate(MODEL, bags, groups=people, folds=2)
    MODEL.fit(bags[np.unique(people, return_index=True)[1]])
    with warned():
        MODEL.fit(READERS[reader](group="visit"))


@pytest.mark.parametrize(
    "model", [km.SMMRegressor(), km.SMMRanker(), km.OneClassSMM(), km.SMMSearchCV(MODEL, {})]
)
def test_each_estimator_warns(model):
    with warned():
        model.fit(READERS["column"]())


def test_evaluating_another_estimator_warns():
    with warned():
        km.evaluate(
            make_pipeline(km.MeanEmbedding(), LogisticRegression()),
            READERS["column"](),
            baselines=[],
        )


@pytest.mark.filterwarnings("default::kmedist.KmedistWarning")
def test_replicates_that_were_appended_apart_reach_the_report(cli):
    for visit in (1, 2):
        km.read_bags(f"visits/{visit}", name_pattern="{person}_{visit}", **LABELS).save(
            "bags", append=True
        )
    done = cli("evaluate bags --folds 2 --report page.html --json")
    assert [warning["code"] for warning in done.json["warnings"]] == ["replicates-split"]
    assert "share a row of the label table" in Path("page.html").read_text()
