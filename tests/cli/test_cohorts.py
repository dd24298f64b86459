"""A stored model on a second cohort, from the command line."""

import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import kmedist as km
from tests.reference import ROOT

BY_PERSON = "--name-pattern {person}_{visit} --label-key person --label status --group person"


def write_cohort(name, seed, n_people=12):
    """Two files for each person, a table of the people, and all of it as one long table."""
    rng = np.random.default_rng(seed)
    people = pd.DataFrame({"person": [f"{name}{i}" for i in range(n_people)]})
    people["status"] = ["healthy", "ill"] * (n_people // 2)
    people["age"] = rng.integers(20, 80, n_people)
    people["site"] = np.arange(n_people) // 4
    people.to_csv(f"{name}.csv", index=False)
    Path(name).mkdir()
    tables = []
    for person in people.to_dict("records"):
        for visit in (1, 2):
            values = rng.integers(0, 4, (10, 2)) * (1 + (person["status"] == "ill"))
            cells = pd.DataFrame(values, columns=["u", "v"])
            cells.to_csv(f"{name}/{person['person']}_{visit}.csv", index=False)
            tables.append(cells.assign(sample=f"{person['person']}_{visit}", **person))
    pd.concat(tables).to_csv(f"{name}_long.csv", index=False)
    return people


@pytest.fixture
def people(cli):
    write_cohort("a", 0)
    return write_cohort("b", 1)


def test_a_label_table_may_be_keyed_in_any_way(cli, people):
    cli(f"fit a --label-table a.csv {BY_PERSON} --covariates age --transform log1p -o model")
    people.rename(columns={"person": "subject"}).to_csv("renamed.csv", index=False)
    files = people.merge(pd.DataFrame({"visit": ["_1", "_2"]}), how="cross")
    files.assign(person=files.pop("person") + files.pop("visit")).to_csv("files.csv", index=False)
    km.read_bags("b", like=km.load("model")).save("store")
    expected = cli("report model b --label-table b.csv -o page.html --json").json
    assert expected["metrics"]["roc_auc"] > 0.9
    assert expected["group_metrics"] is not None
    assert "The transform log1p was applied to u, v" in Path("page.html").read_text()
    for source, table in (("b", "renamed"), ("b", "files"), ("store", "b"), ("store", "files")):
        found = cli(
            f"report model {source} --label-table {table}.csv -o page.html --overwrite --json"
        )
        assert found.json["metrics"] == expected["metrics"]
        assert (
            found.json["baselines"]["covariates_alone"] == expected["baselines"]["covariates_alone"]
        )

    pd.read_csv("files.csv").rename(columns={"person": "file"}).to_csv("named.csv", index=False)
    for data in ("b --label-table named.csv", "b_long.csv --bag sample"):
        found = cli(f"report model {data} -o page.html --overwrite --json").json
        assert found["intervals"] == expected["intervals"]

    people[["person", "age"]].to_csv("ages.csv", index=False)
    first = cli("predict model b --label-table ages.csv --json").json["predictions"][0]
    assert list(first)[-2:] == ["novelty", "group"]
    assert (first["id"], first["group"]) == ("b0_1", "b0")
    assert "lack the covariate 'age'" in cli("predict model b", status=2).err


def test_one_long_table_brings_its_covariates_labels_and_groups(cli, people):
    flags = "--bag sample --label status --group person --covariates age --thin 8"
    result = cli(
        f"evaluate a_long.csv {flags} --folds site --n-permutations 19 -o out.csv --json"
    ).json
    assert (result["inputs"][0]["used"], result["n_samples"]) == (["u", "v"], 24 * 8)
    assert result["n_folds"] == 3
    assert result["pvalue"] <= 0.1
    assert pd.read_csv("out.csv")["group"].nunique() == 12

    cli(f"fit a_long.csv {flags} --exclude site -o model")
    km.read_bags("b_long.csv", like=km.load("model")).save("store")
    from_files = cli("report model b_long.csv -o files.html --json").json
    from_store = cli("report model store -o store.html --json").json
    assert from_files["n_samples"] == 24 * 8
    for key in ("metrics", "intervals", "group_metrics"):
        assert from_store[key] == from_files[key] is not None
    assert "With 12 groups" in Path("store.html").read_text()


def test_thinning_follows_the_seed(cli, people):
    for seed in (0, 1):
        cli(f"embed a --thin 3 --kernel linear --seed {seed} -o e{seed}")
    assert km.load("e0").sizes.max() == 3
    assert not np.array_equal(*(np.asarray(km.load(name).values) for name in ("e0", "e1")))
    assert "several points" in cli("ingest a.csv --columns age --thin 3 -o x", status=2).err


def test_a_neglected_class_is_warned_of(cli):
    pd.DataFrame({"x": np.arange(60) % 2, "y": np.arange(60) < 8}).to_csv("rows.csv", index=False)
    found = cli("evaluate rows.csv --label y -C 1 --folds 2 --report page.html --json").json
    assert "class-neglected" in [warning["code"] for warning in found["warnings"]]
    assert "--class-weight" in Path("page.html").read_text()


def test_a_model_of_the_first_release_predicts_and_asks_to_be_refitted(cli):
    with zipfile.ZipFile(ROOT / "tests" / "store" / "format-1.zip") as archive:
        archive.extractall(".")
    run = cli("predict exact_classifier bags --json")
    assert "novelty" not in run.json["predictions"][0]
    assert "refitted for novelty" in run.err
    model = km.load("exact_classifier")
    model.save("again")
    with pytest.raises(km.KmedistError, match="refitted for novelty"):
        km.load("again").novelty(km.load("bags"))
